// How many jobs a worker takes at a time: beyond its slots if they are quick, so that they share round trips; and fewer
// than its slots if they block the event loop, since each that has to be given back has counted against a queue's rate.

/** A worker takes as many jobs ahead as it has just done in this many milliseconds. */
const WINDOW = 50;
const MOST_AHEAD = 2000;
const PAUSE = 1000;
/** A runner that answers within this time could have started twice as many jobs before any was given back. */
const QUICK_ANSWER = 100;

export class Pace {
  /** The most jobs to ask for at once. While this is finite, the runner has to answer a knock after each batch. */
  limit = 1;
  #windowEnds = 0;
  #pausedUntil = 0;
  #done = 0;
  #doneBefore = 0;

  noteEnd(deliveredAt: number, now: number): void {
    this.#turn(now);
    // A quick job may have waited for one window, behind the others that were taken ahead.
    if (now - deliveredAt < 2 * WINDOW) this.#done += 1;
  }

  /** Doubles or halves the limit, by how long the runner has taken to answer. */
  noteAnswer(took: number, concurrency: number): void {
    this.limit = took < QUICK_ANSWER ? 2 * this.limit : Math.ceil(this.limit / 2);
    if (this.limit > 2 * concurrency) this.limit = Infinity;
  }

  pause(now: number): void {
    this.#pausedUntil = now + PAUSE;
  }

  ahead(now: number): number {
    this.#turn(now);
    return now < this.#pausedUntil ? 0 : Math.min(MOST_AHEAD, Math.max(this.#done, this.#doneBefore));
  }

  #turn(now: number): void {
    if (now < this.#windowEnds) return;
    this.#doneBefore = now < this.#windowEnds + WINDOW ? this.#done : 0;
    this.#done = 0;
    this.#windowEnds = now + WINDOW;
  }
}
