// The entry point on Node. It adds the worker, and uses Node's own HTTP client, which takes half the time that
// `fetch` does, and can be told which certificates to trust.

import { AsyncLocalStorage } from "node:async_hooks";

import { platform } from "../platform.js";
import { overHttp } from "./http.js";
import { work } from "./work.js";

export * from "../index.js";

platform.transport = overHttp;
platform.work = work;
platform.trace = new AsyncLocalStorage();
