// A worker that needs only Node 18: node worker.mjs QUEUE

const { MILLPOND_URL: server = "http://localhost:1337", MILLPOND_TOKEN: token } = process.env;
const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
const queue = encodeURIComponent(process.argv[2]);

/**
 * Your work goes here. It has to end within the lease, and be safe to repeat.
 * @param {{body: string}} job
 */
async function handle(job) {
  const { to } = JSON.parse(job.body);
  console.log("writing to", to);
}

/**
 * @param {string} action
 * @param {object} request
 * @returns {Promise<any>}
 */
async function call(action, request) {
  for (;;) {
    try {
      const options = { method: "POST", headers, body: JSON.stringify(request) };
      const reply = await fetch(`${server}/api/queues/${queue}/${action}`, options);
      if (reply.ok) return await reply.json();
      console.error(await reply.text());
      if (reply.status < 500 && ![408, 429].includes(reply.status)) process.exit(1);
    } catch (error) {
      console.error(`trying again: ${error}`);
    }
    await new Promise((resume) => setTimeout(resume, 1000));
  }
}

for (;;) {
  for (const job of (await call("receive", { wait: "30s", lease: "5m" })).messages) {
    // With `late`, an ack or nack still counts if an outage delays it past the lease.
    const claim = { receipts: [job.receipt], late: true };
    await handle(job).then(
      () => call("ack", claim),
      (error) => call("nack", { ...claim, error: String(error) }),
    );
  }
}
