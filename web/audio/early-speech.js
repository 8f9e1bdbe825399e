const MAX_CHUNKS = 750; // 30 s
const RUN_UP_CHUNKS = 8;
const SPEECH_LEVEL = 0.4; // -36 dB

/** What the caller says while WebRTC connects, which can take seconds if it has to fall back. */
export class EarlySpeech {
  spoken = false;
  /** @type {Float32Array[] | null} null once some speech could not be kept */
  #chunks = [];

  /**
   * @param {Float32Array} chunk
   * @param {number} level from 0 to 1
   */
  add(chunk, level) {
    this.spoken ||= level > SPEECH_LEVEL;
    if (!this.#chunks) return;
    this.#chunks.push(chunk);
    if (!this.spoken) this.#chunks = this.#chunks.slice(-RUN_UP_CHUNKS);
    else if (this.#chunks.length > MAX_CHUNKS) this.#chunks = null;
  }

  /** @returns {Float32Array | null} in one piece, since an encoder that is given many at once seems stuck */
  take() {
    const chunks = this.#chunks;
    this.forget();
    return this.spoken && chunks ? Float32Array.from(chunks.flatMap((chunk) => [...chunk])) : null;
  }

  /** After a wait in the queue it would be stale. */
  forget() {
    this.#chunks = this.spoken ? null : [];
  }
}
