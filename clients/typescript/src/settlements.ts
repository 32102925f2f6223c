// How an attempt ends, and the request that tells the server.

/** `fields` is JSON, so that a result is written only once: the further members of an object, each after a comma. */
export interface Settlement {
  verb: "ack" | "nack" | "release";
  fields: string;
}

export const ACK: Settlement = { verb: "ack", fields: "" };
export const RELEASE: Settlement = { verb: "release", fields: "" };

export function release(seconds: number): Settlement {
  return { verb: "release", fields: `,"delay":${seconds}` };
}

export function nack(error: string, fields = ""): Settlement {
  return { verb: "nack", fields: `,"error":${JSON.stringify(error)}${fields}` };
}

export interface Entry {
  verb: Settlement["verb"] | "extend";
  fields: string;
  job: { queue: string; receipt: string };
}

/** Returns a request for `/api/receive` that only settles and extends. There has to be at least one entry. */
export function report(entries: Entry[]): string {
  const lists = { ack: "", nack: "", release: "", extend: "" };
  for (const { verb, fields, job } of entries) {
    const entry = `{"queue":${JSON.stringify(job.queue)},"receipt":${JSON.stringify(job.receipt)}${fields}}`;
    lists[verb] += lists[verb] ? `,${entry}` : entry;
  }
  const members = Object.entries(lists).map(([verb, list]) => `"${verb}":[${list}]`);
  // The route wants some queue to receive from, even with a `max` of 0.
  return `{"queues":${JSON.stringify([entries[0]?.job.queue])},"max":0,"late":true,${members.join()}}`;
}
