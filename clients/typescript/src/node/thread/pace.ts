// How many jobs a worker takes at a time: beyond its slots if they are quick, so that they share round trips; and fewer
// than its slots if they block the event loop, since each that has to be given back has counted against a queue's rate.

/** A worker takes as many jobs ahead as it has just done in this many milliseconds. */
const WINDOW = 50;
const MOST_AHEAD = 2000;
const PAUSE = 1000;
/** A task that holds the thread for longer than this as it starts counts as one that blocks. */
const BLOCKING = 100;
/** How long a job can wait to start before it is given back, for a worker that is free. */
const USUAL_PATIENCE = 250;

export class Pace {
  /** The most jobs to ask for at once. While this is finite, the runner has to answer a knock after each batch. */
  limit = 1;
  /** How long a job can wait to start. It is longer than usual while each turn of the event loop takes long. */
  patience = USUAL_PATIENCE;
  #windowEnds = 0;
  #pausedUntil = 0;
  #done = 0;
  #doneBefore = 0;

  noteEnd(deliveredAt: number, now: number): void {
    this.#turn(now);
    // A quick job may have waited for one window, behind the others that were taken ahead.
    if (now - deliveredAt < 2 * WINDOW) this.#done += 1;
  }

  /** Takes in how long the runner has taken to answer a knock, and the longest that a task has blocked it meanwhile. */
  noteAnswer(took: number, blocked: number, concurrency: number): void {
    this.patience = Math.max(USUAL_PATIENCE, 2 * took);
    this.limit = blocked > BLOCKING ? 1 : 4 * this.limit;
    if (this.limit > 4 * concurrency) this.limit = Infinity;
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
