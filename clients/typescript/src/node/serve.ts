// Runs `millpond serve` for a test.

import { spawn } from "node:child_process";
import { once } from "node:events";
import type { Socket } from "node:net";
import { createInterface } from "node:readline";

export interface Process {
  url: string;
  stop(): Promise<void>;
}

/** Starts a server on a free port, in memory or on a database. It ends with this process, if not before. */
export async function serve(postgres: string | undefined): Promise<Process> {
  const binary = process.env.MILLPOND_BINARY || "millpond";
  const env = {
    // A developer's own settings must not lead a test to real data.
    ...Object.fromEntries(Object.entries(process.env).filter(([name]) => !name.startsWith("MILLPOND_"))),
    ...(postgres ? { MILLPOND_POSTGRES: postgres } : { MILLPOND_MEMORY: "true" }),
    MILLPOND_LOG_LEVEL: "error",
    MILLPOND_DEFAULTS__KEEP_FINISHED: "forever",
  };
  const flags = ["serve", "--http", "127.0.0.1:0", "--stomp", "off"];
  const child = spawn(binary, flags, { env, stdio: ["ignore", "pipe", "inherit"] });
  await once(child, "spawn").catch((cause: unknown) => {
    throw new Error(
      "a test needs the `millpond` program; put it on the path, or name it in MILLPOND_BINARY",
      { cause },
    );
  });
  const exited = once(child, "exit");
  const kill = () => child.kill("SIGKILL");
  process.on("exit", kill);
  const stop = async () => {
    process.off("exit", kill);
    child.ref();
    kill();
    await exited;
  };
  for await (const line of createInterface(child.stdout)) {
    const [url] = /http:\/\/\S+:\d+/.exec(line) ?? [];
    if (!url) continue;
    // A test that forgets to close its pond still ends.
    child.unref();
    (child.stdout as Socket).unref();
    return { url, stop };
  }
  await stop();
  throw new Error(`${binary} did not start; its standard error says why`);
}
