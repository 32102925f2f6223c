// How a worker makes room for a job that may have crashed another, and so has to run alone.
//
// | once such a job has come | the worker                                                                     |
// | ------------------------ | ------------------------------------------------------------------------------ |
// | and the worker is idle   | runs it, and receives nothing until it is settled                              |
// | and other jobs are held  | gives it back to its old place, and receives nothing until it is idle          |
// | and that takes too long  | receives again, and puts such jobs off until the jobs that were running end    |
//
// The time that it waits then doubles, so that a worker that is never idle still runs such jobs in the end.

import { RELEASE, type Settlement, release } from "../../settlements.js";

const FIRST_WAIT = 3000;
const SHORTEST_DELAY = 1000;
const LONGEST_DELAY = 30_000;

export class Isolation {
  /** Until when the worker receives nothing, unless it is idle sooner. */
  #waitsUntil: number | undefined;
  #longestWait = FIRST_WAIT;
  /** The numbers of the jobs that outlasted the last wait, and are still running. */
  #longJobs = new Set<number>();
  #gaveUpAt = 0;

  get isOn(): boolean {
    return this.#waitsUntil !== undefined;
  }

  /** Returns how to give back a job that has to run alone, or undefined if it can run now. */
  admit(isIdle: boolean, now: number): Settlement | undefined {
    if (this.#longJobs.size > 0) {
      // The delay grows with the age of the long jobs, so that the job does not come every second for hours.
      return release(
        Math.round(Math.min(LONGEST_DELAY, Math.max(SHORTEST_DELAY, (now - this.#gaveUpAt) / 4))) / 1000,
      );
    }
    this.#waitsUntil = isIdle ? Infinity : now + this.#longestWait;
    return isIdle ? undefined : RELEASE;
  }

  noteEnd(number: number): void {
    this.#longJobs.delete(number);
  }

  noteIdle(): void {
    this.#waitsUntil = undefined;
    this.#longestWait = FIRST_WAIT;
  }

  checkDeadline(held: Iterable<number>, now: number): void {
    if (this.#waitsUntil === undefined || now < this.#waitsUntil) return;
    this.#waitsUntil = undefined;
    this.#longestWait *= 2;
    this.#longJobs = new Set(held);
    this.#gaveUpAt = now;
  }
}
