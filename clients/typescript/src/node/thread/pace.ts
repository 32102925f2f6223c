// How many jobs a worker takes beyond its slots, so that quick jobs share round trips.

/** A worker takes as many jobs ahead as it has just done in this many milliseconds. */
const WINDOW = 50;
const MOST_AHEAD = 2000;
const PAUSE = 1000;

export class Pace {
  #windowEnds = 0;
  #pausedUntil = 0;
  #done = 0;
  #doneBefore = 0;

  noteEnd(deliveredAt: number, now: number): void {
    this.#turn(now);
    // A quick job may have waited for one window, behind the others that were taken ahead.
    if (now - deliveredAt < 2 * WINDOW) this.#done += 1;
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
