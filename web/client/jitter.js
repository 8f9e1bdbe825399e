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
   * The slowest message is left out, since it may have been held up by an outage.
   *
   * @param {number} transitMs
   */
  allowanceMs(transitMs) {
    const laterMs = this.#transitsMs.map((each) => each - transitMs).filter((ms) => ms > 0 && ms < OUTAGE_MS);
    return laterMs.sort((a, b) => b - a)[1] ?? 0;
  }
}
