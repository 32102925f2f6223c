// Drives @stomp/stompjs over WebSocket for __main__.py. Messages are JSON, with bodies in base64.
//
//   node stompjs.js URL send QUEUE < messages
//   node stompjs.js URL receive QUEUE COUNT > messages
//   node stompjs.js URL tour QUEUE
import assert from "node:assert/strict";
import { EventEmitter, on } from "node:events";
import { json } from "node:stream/consumers";

import { Client } from "@stomp/stompjs";
import WebSocket from "ws";

const [url, action, queue, count] = process.argv.slice(2);
const destination = `/queue/${queue}`;

function connect(options = {}) {
  return new Promise((resolve) => {
    const client = new Client({
      webSocketFactory: () => new WebSocket(url, client.stompVersions.protocolVersions()),
      reconnectDelay: 0,
      onConnect: () => resolve(client),
      onStompError: (frame) => assert.fail(frame.headers.message),
      ...options,
    });
    client.activate();
  });
}

// Calls `act` with a new receipt id, and resolves when the server's RECEIPT for that id arrives.
function confirmed(client, act) {
  const receipt = crypto.randomUUID();
  return new Promise((resolve) => {
    client.watchForReceipt(receipt, resolve);
    act(receipt);
  });
}

// Subscribes, and returns a function that waits for the next message.
function subscribe(client, to, headers = {}) {
  const arrivals = new EventEmitter();
  const messages = on(arrivals, "message");
  client.subscribe(to, (message) => arrivals.emit("message", message), headers);
  return async () => (await messages.next()).value[0];
}

const actions = {
  async send(client) {
    for (const { body, headers } of await json(process.stdin)) {
      const binaryBody = Buffer.from(body, "base64");
      await confirmed(client, (receipt) =>
        client.publish({ destination, binaryBody, headers: { ...headers, receipt } }),
      );
    }
  },

  async receive(client) {
    const next = subscribe(client, destination, { ack: "client-individual" });
    const messages = [];
    while (messages.length < count) {
      const message = await next();
      const body = Buffer.from(message.binaryBody).toString("base64");
      messages.push({ body, headers: message.headers });
      message.ack();
    }
    console.log(JSON.stringify(messages));
  },

  // Exercises heart-beats, nacks, replies, transactions and the refusal of a message that is too large.
  async tour(client) {
    assert.equal(client.webSocket.protocol, "v12.stomp");
    let beat;
    const beaten = new Promise((resolve) => (beat = resolve));
    const worker = await connect({
      heartbeatIncoming: 1000,
      heartbeatOutgoing: 1000,
      onHeartbeatReceived: beat,
      splitLargeFrames: true,
      maxWebSocketChunkSize: 7,
    });
    const replies = subscribe(client, "/temp-queue/answers");
    client.publish({ destination, body: "ping", headers: { "reply-to": "/temp-queue/answers" } });

    const jobs = subscribe(worker, destination, { ack: "client" });
    (await jobs()).nack({ delay: "0" });
    const job = await jobs();
    assert.equal(job.headers.redelivered, "true");
    await beaten;

    // Forwarding the headers sends the old content-length before the new one.
    const headers = { ...job.headers, destination: job.headers["reply-to"] };
    client.publish({ headers, binaryBody: Buffer.from("a longer pong") });
    assert.equal((await replies()).body, "a longer pong");

    const { id: transaction, commit } = worker.begin();
    worker.publish({ headers: { ...headers, transaction }, body: "pöng" });
    job.ack({ transaction });
    commit();
    assert.equal((await replies()).body, "pöng");
    await worker.deactivate();

    const refusal = await new Promise((resolve) => {
      connect({ onStompError: resolve }).then((sender) =>
        sender.publish({ destination, binaryBody: Buffer.alloc(17 << 20) }),
      );
    });
    assert.match(refusal.headers.message, /send less/);
  },
};

const client = await connect();
await actions[action](client);
await client.deactivate();
