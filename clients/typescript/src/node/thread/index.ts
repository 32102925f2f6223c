// The start of a worker's lease thread. ../protocol.ts says what it is for.

import { workerData } from "node:worker_threads";

import { platform } from "../../platform.js";
import { overHttp } from "../http.js";
import type { Setup } from "../protocol.js";
import { Supervisor } from "./supervisor.js";

platform.transport = overHttp;
void new Supervisor(workerData as Setup).run();
