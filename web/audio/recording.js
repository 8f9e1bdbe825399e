import { INPUT_RATE } from "../client/index.js";
import { toPcm16 } from "../client/wire.js";

export const MAX_RECORDING_MINUTES = 15; // 58 MB in stereo

/** The last minutes of some sound at `INPUT_RATE`. */
export class Recording {
  /** Whether its start has been dropped. */
  cut = false;
  #channels;
  /** @type {Int16Array<ArrayBuffer>[]} */
  #chunks = [];
  #bytes = 0;

  /** @param {number} channels */
  constructor(channels) {
    this.#channels = channels;
  }

  get empty() {
    return this.#bytes === 0;
  }

  /** @param {Float32Array[]} sides one for each channel, of equal lengths */
  add(...sides) {
    const channels = this.#channels;
    const chunk = new Int16Array(channels * sides[0].length);
    sides.map(toPcm16).forEach((side, channel) => {
      for (let i = 0; i < side.length; i++) chunk[channels * i + channel] = side[i];
    });
    this.#chunks.push(chunk);
    this.#bytes += chunk.byteLength;
    while (this.#bytes > MAX_RECORDING_MINUTES * 60 * INPUT_RATE * 2 * channels) {
      this.#bytes -= this.#chunks.shift()?.byteLength ?? 0;
      this.cut = true;
    }
  }

  toWav() {
    const frameBytes = 2 * this.#channels;
    const parts = [
      ["RIFF", Uint32Array.of(36 + this.#bytes), "WAVE"],
      ["fmt ", Uint32Array.of(16), Uint16Array.of(1, this.#channels)],
      [Uint32Array.of(INPUT_RATE, INPUT_RATE * frameBytes), Uint16Array.of(frameBytes, 16)],
      ["data", Uint32Array.of(this.#bytes)],
      this.#chunks,
    ];
    return new Blob(parts.flat(), { type: "audio/wav" });
  }
}
