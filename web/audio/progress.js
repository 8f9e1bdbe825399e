const INTERVAL_MS = 250;

/** Turns the player's frequent status into the few reports that the server wants, of sound that has been heard. */
export class Progress {
  #report;
  #reply = 0;
  #readMs = 0;
  #heardMs = 0;
  #reportedMs = 0;

  /** @param {(reply: number, ms: number) => void} report */
  constructor(report) {
    this.#report = report;
  }

  /**
   * @param {{playing: boolean, reply: number, playedMs: number}} status
   * @param {number} latencyMs from the player to the loudspeaker
   */
  update({ playing, reply, playedMs }, latencyMs) {
    if (reply !== this.#reply) {
      this.#reply = reply;
      this.#readMs = this.#heardMs = this.#reportedMs = 0;
    }
    // Once the player stands still, what is on its way to the loudspeaker is as good as heard.
    const still = !playing || playedMs === this.#readMs;
    this.#readMs = playedMs;
    this.#heardMs = Math.max(this.#heardMs, still ? playedMs : playedMs - latencyMs);
    const newMs = this.#heardMs - this.#reportedMs;
    if (newMs >= INTERVAL_MS || (newMs > 0 && (still || this.#reportedMs === 0))) this.reportNow();
  }

  /** @param {number} reply which may not have begun to play */
  reportNow(reply = this.#reply) {
    if (reply < this.#reply || reply === 0) return;
    if (reply === this.#reply) this.#reportedMs = this.#heardMs;
    this.#report(reply, reply === this.#reply ? this.#heardMs : 0);
  }
}
