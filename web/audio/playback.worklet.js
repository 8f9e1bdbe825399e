import { OUTPUT_RATE } from "../client/rates.js";
import { Resampler } from "../client/resampler.js";
import { PlaybackBuffer } from "./playback-buffer.js";

const STATUS_INTERVAL_S = 0.05;

/** Takes the player's commands, and posts its buffer's status at intervals and whenever it starts or stops. */
class PlaybackProcessor extends AudioWorkletProcessor {
  #buffer = new PlaybackBuffer();
  // Resampling after the buffer leaves no seams between pieces, and spreads the work evenly over time.
  #resampler = new Resampler(OUTPUT_RATE, sampleRate);
  #block = new Float32Array(64);
  #playing = false;
  #statusDue = 0;

  constructor() {
    super();
    this.port.onmessage = ({ data }) => this.#obey(data);
  }

  /** @param {import("./playback-buffer.js").PlayerCommand} command */
  #obey(command) {
    switch (command.type) {
      case "lead":
        return this.#buffer.setLead(command.ms);
      case "audio":
        return this.#buffer.push(command.reply, command.samples);
      case "reply_end":
        return this.#buffer.end(command.reply);
      case "duck":
        return this.#buffer.duck(command.reply);
      case "unduck":
        return this.#buffer.duck(0);
      case "flush":
        return this.#buffer.flush(command.reply);
      case "hold":
        this.#buffer.held = command.held;
    }
  }

  /**
   * @param {Float32Array[][]} _inputs
   * @param {Float32Array[][]} outputs
   */
  process(_inputs, outputs) {
    const output = outputs[0][0];
    let filled = this.#resampler.read(output);
    while (filled < output.length) {
      this.#buffer.read(this.#block);
      this.#resampler.write(this.#block);
      filled = this.#resampler.read(output, filled);
    }
    if (this.#playing !== this.#buffer.playing || currentTime >= this.#statusDue) {
      this.#playing = this.#buffer.playing;
      this.#statusDue = currentTime + STATUS_INTERVAL_S;
      this.port.postMessage(this.#buffer.status);
    }
    return true;
  }
}

registerProcessor("playback", PlaybackProcessor);
