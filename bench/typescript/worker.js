// Runs the worker of the library that its argument names.

import { LIBRARIES } from "./libraries.js";

await LIBRARIES[process.argv[2]]().work();
