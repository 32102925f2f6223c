// What differs between Node and the runtimes that have only `fetch`. Node's entry point fills this in, so no file
// outside the folder `node` imports any of Node's modules.

import type { App, WorkOptions } from "./app.js";

export interface Request {
  url: string;
  method: string;
  headers: Record<string, string>;
  body: string | undefined;
  /** How many milliseconds the reply may take. */
  timeout: number;
  /** Whether the server may hold the request on purpose, so that no other should queue behind it. */
  waits: boolean;
  signal: AbortSignal | undefined;
}

export type Transport = (request: Request) => Promise<{ status: number; text: string }>;

/** Holds a value for the length of a call, and of all that the call awaits. */
interface Context<T> {
  run<Result>(value: T, call: () => Result): Result;
  getStore(): T | undefined;
}

interface Platform {
  transport(caCert: string | undefined): Transport;
  work(app: App, options: WorkOptions): Promise<void>;
  /** The trace headers of the job that the calling code is part of. */
  trace?: Context<Record<string, string>>;
}

export const platform: Platform = {
  transport(caCert) {
    if (!caCert) return overFetch((url, init) => fetch(url, init));
    throw new TypeError(
      "`caCert` and MILLPOND_CA_CERT do not work in a bundle or outside Node; use the runtime's own setting, such as " +
        "NODE_EXTRA_CA_CERTS",
    );
  },
  work() {
    throw new Error(
      "a worker needs Node.js; run `app.work()` there, and if you bundle it, mark the package millpond as external",
    );
  },
};

export type Fetch = (url: string, init: RequestInit) => Promise<Response>;

export function overFetch(fetch: Fetch): Transport {
  return async ({ url, method, headers, body, timeout, signal }) => {
    const controller = new AbortController();
    const abort = () => controller.abort(new Error("it does not answer"));
    const timer = setTimeout(abort, timeout);
    signal?.addEventListener("abort", abort);
    try {
      const reply = await fetch(url, {
        method,
        headers,
        body,
        redirect: "manual",
        signal: controller.signal,
      });
      return { status: reply.status, text: await reply.text() };
    } finally {
      clearTimeout(timer);
      signal?.removeEventListener("abort", abort);
    }
  };
}
