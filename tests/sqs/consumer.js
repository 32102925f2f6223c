// Uses the server at the URL in its argument through AWS's JavaScript SDK, which verifies checksums, and sqs-consumer.

import assert from "node:assert/strict";
import { once } from "node:events";

import * as sqs from "@aws-sdk/client-sqs";
import { Consumer } from "sqs-consumer";

const client = new sqs.SQS({ endpoint: process.argv[2], region: "us-east-1" });
await assert.rejects(client.getQueueUrl({ QueueName: "javascript" }), sqs.QueueDoesNotExist);
const { QueueUrl } = await client.createQueue({ QueueName: "javascript" });

const names = Array.from({ length: 10 }, (_, n) => `job ${n} é🐸\r\n`);
const MessageAttributes = { bytes: { DataType: "Binary", BinaryValue: new Uint8Array([0, 255]) } };
const Entries = names.map((MessageBody, n) => ({ Id: `${n}`, MessageBody, MessageAttributes }));
assert.equal((await client.sendMessageBatch({ QueueUrl, Entries })).Successful.length, 10);

// The first job fails once. The second runs until its heartbeat has extended its visibility.
const heartbeat = new EventTarget();
client.middlewareStack.add((next) => async (call) => {
  const reply = await next(call);
  if (call.input.ReceiptHandle && call.input.VisibilityTimeout > 0)
    heartbeat.dispatchEvent(new Event("beat"));
  return reply;
});
const runs = [];
const consumer = Consumer.create({
  sqs: client,
  queueUrl: QueueUrl,
  batchSize: 10,
  visibilityTimeout: 60,
  heartbeatInterval: 1,
  terminateVisibilityTimeout: true,
  messageSystemAttributeNames: ["ApproximateReceiveCount"],
  messageAttributeNames: ["All"],
  async handleMessage(message) {
    runs.push(message);
    if (message.Body === names[0] && message.Attributes.ApproximateReceiveCount === "1")
      throw new Error("once");
    if (message.Body === names[1]) await once(heartbeat, "beat");
    return message;
  },
});
consumer.on("error", assert.ifError);
let left = names.length;
consumer.on("message_processed", () => --left || consumer.stop({ abort: true }));
consumer.start();
await once(consumer, "stopped");

assert.deepEqual(runs.map((message) => message.Body).sort(), [names[0], ...names]);
assert.deepEqual(runs[0].MessageAttributes, MessageAttributes);
const { Attributes } = await client.getQueueAttributes({ QueueUrl, AttributeNames: ["All"] });
assert.deepEqual(
  [Attributes.ApproximateNumberOfMessages, Attributes.ApproximateNumberOfMessagesNotVisible],
  ["0", "0"],
);
