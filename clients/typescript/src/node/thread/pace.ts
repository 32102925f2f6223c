// How many jobs a worker takes at a time: beyond its slots if they are quick, so that they share round trips; and fewer
// than its slots if they block the event loop, since each that has to be given back has counted against a queue's rate.

/** A worker takes as many jobs ahead as it has just done in this many milliseconds. */
const WINDOW = 50;
const MOST_AHEAD = 4000;
const PAUSE = 1000;
/** How long it may take to start all the jobs of a batch. */
const TIME_TO_START = 100;
/** How long a job can wait to start before it is given back, so that another worker can take it. */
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

  get isLoopSlow(): boolean {
    return this.patience > USUAL_PATIENCE;
  }

  /** Takes in how long the runner has taken to answer a knock, and how long a task holds it as it starts. */
  noteAnswer(took: number, startDuration: number, concurrency: number): void {
    this.patience = Math.max(USUAL_PATIENCE, 2 * took);
    this.limit = Math.max(1, Math.min(4 * this.limit, Math.floor(TIME_TO_START / startDuration)));
    if (this.limit > concurrency && !this.isLoopSlow) this.limit = Infinity;
  }

  /** Turns knocks back on, to learn why a job could not start. */
  noteGivenBack(): void {
    if (this.limit === Infinity) this.limit = 1;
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
