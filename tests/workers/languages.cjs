// The TypeScript side of test_languages.py: a worker whose task calls one of Python's.

const { App } = require("millpond");

const app = new App();
const echo = app.declare("echo", { queue: "python" });
const fail = app.declare("fail", { queue: "python" });

app.task("relay", { queue: "typescript" }, async (args) => (await echo.send(args)).result());
app.task("relay_failure", { queue: "typescript", maxAttempts: 1 }, async () => (await fail.send()).result());

app.work();
