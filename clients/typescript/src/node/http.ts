import { readFileSync } from "node:fs";
import * as http from "node:http";
import * as https from "node:https";

import type { Transport } from "../platform.js";

/** Further requests wait their turn, so that ten thousand sends at once do not open as many connections. */
const MOST_CONNECTIONS = 64;
/** Proxies close a connection that is idle for a minute, and a request must not cross with that. */
const LONGEST_IDLE = 30_000;

/** Returns a transport that keeps its connections open. Idle ones do not keep the process from ending. */
export function overHttp(caCert: string | undefined): Transport {
  const options = { keepAlive: true, timeout: LONGEST_IDLE, ca: caCert && readFileSync(caCert) };
  const agents = (Agent: typeof http.Agent) => ({
    quick: new Agent({ ...options, maxSockets: MOST_CONNECTIONS }),
    waiting: new Agent(options),
  });
  const plain = agents(http.Agent);
  const secure = agents(https.Agent);

  return ({ url, method, headers, body, timeout, waits, signal }) =>
    new Promise((resolve, reject) => {
      const [client, { quick, waiting }] = url.startsWith("https:") ? [https, secure] : [http, plain];
      const request = client.request(
        url,
        { method, headers, signal, agent: waits ? waiting : quick },
        (reply) => {
          const chunks: Buffer[] = [];
          reply.on("data", (chunk: Buffer) => chunks.push(chunk));
          reply.on("end", () =>
            resolve({ status: reply.statusCode ?? 0, text: Buffer.concat(chunks).toString() }),
          );
          reply.on("error", reject);
        },
      );
      // If the event loop was blocked, the reply may be there unread. So the sockets get one more look first.
      const giveUp = () => setImmediate(() => request.destroy(new Error("it does not answer")));
      const timer = setTimeout(giveUp, timeout);
      request.on("close", () => clearTimeout(timer));
      request.on("error", reject);
      request.end(body);
    });
}
