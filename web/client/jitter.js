const KEPT = 30;
const OUTAGE_MS = 1000;

/** How much later than a given message of the server's the next ones may come. The two clocks need not agree. */
export class Jitter {
  /** @type {number[]} */
  #transitsMs = [];

  /** @param {number} transitMs a message's time of arrival, less the time at which it was sent */
  add(transitMs) {
    this.#transitsMs = [...this.#transitsMs.slice(1 - KEPT), transitMs];
  }

  /**
   * The slowest message is left out, since an outage may have held it up. A margin makes up for that.
   *
   * @param {number} transitMs
   */
  allowanceMs(transitMs) {
    const laterMs = this.#transitsMs.map((each) => each - transitMs).filter((ms) => Math.abs(ms) < OUTAGE_MS);
    if (laterMs.length < 3) return 0;
    laterMs.sort((a, b) => a - b);
    const [highMs, medianMs] = [laterMs[laterMs.length - 2], laterMs[laterMs.length >> 1]];
    return Math.max(0, highMs + (highMs - medianMs) / 2);
  }
}
