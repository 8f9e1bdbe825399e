import { PlaybackBuffer } from "../../web/audio/playback-buffer.js";
import { concatenate, random } from "./signals.js";

export const PER_MS = 24;

/** A loudspeaker on a fake clock. Test speech is never zero, so every silence in `heard` is the buffer's. */
export class Speaker {
  reply = 1;
  buffer = new PlaybackBuffer();
  #samples = new Float32Array(120_000 * PER_MS);
  #nowMs = 0;
  #next = random(7);

  get heard() {
    return this.#samples.subarray(0, this.#nowMs * PER_MS);
  }

  wait(ms) {
    this.buffer.read(this.#samples.subarray(this.#nowMs * PER_MS, (this.#nowMs + ms) * PER_MS));
    this.#nowMs += ms;
  }

  push(ms) {
    const piece = Float32Array.from({ length: ms * PER_MS }, () => 0.5 + 0.001 * this.#next());
    this.buffer.push(this.reply, piece);
    return piece;
  }

  end() {
    this.buffer.end(this.reply++);
  }

  /** Plays out a reply whose pieces are made once a second and arrive after these lags. */
  turn(lagsMs, lastMs = 1000) {
    return this.play(lagsMs.map((lagMs, i) => [i * 1000 + lagMs, i === lagsMs.length - 1 ? lastMs : 1000]));
  }

  /** Plays out a reply, given each piece's arrival and length in ms. */
  play(arrivals) {
    const startMs = this.#nowMs;
    const pieces = arrivals.map(([atMs, ms]) => {
      this.wait(Math.max(0, startMs + atMs - this.#nowMs));
      return this.push(ms);
    });
    this.end();
    while (this.buffer.playing) this.wait(1);
    const heard = this.heard.subarray(startMs * PER_MS);
    this.wait(10);
    const onset = heard.findIndex(Boolean);
    const speech = heard.subarray(onset);
    return {
      sent: concatenate(pieces),
      speech,
      leadMs: onset / PER_MS - arrivals[0][0],
      gapMs: speech.filter((sample) => sample === 0).length / PER_MS,
    };
  }
}
