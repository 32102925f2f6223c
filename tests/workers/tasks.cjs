// The scenarios' job as a task of the npm package.

const { once } = require("node:events");
const { connect } = require("node:net");
const { App } = require("millpond");

const app = new App();

app.task("scenario", { queue: "scenarios" }, async ({ port, name }, job) => {
  const harness = connect(port, "127.0.0.1");
  try {
    harness.write(`${name}\n`);
    const order = String(await once(harness, "data", { signal: job.signal }));
    if (order === "c") process.kill(process.pid, "SIGKILL");
    if (order !== "s") throw new Error("told to fail");
  } finally {
    harness.destroy();
  }
});

app.work({ concurrency: 2 });
