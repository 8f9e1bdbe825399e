import { INPUT_RATE } from "../client/rates.js";
import { Resampler } from "../client/resampler.js";

const CHUNK_SAMPLES = 0.04 * INPUT_RATE;

/** Posts its two inputs, the microphone and the player, as chunks of the same 40 ms. Its own output stays silent. */
class CaptureProcessor extends AudioWorkletProcessor {
  #resamplers = [new Resampler(sampleRate, INPUT_RATE), new Resampler(sampleRate, INPUT_RATE)];
  #chunks = [new Float32Array(CHUNK_SAMPLES), new Float32Array(CHUNK_SAMPLES)];
  #filled = 0;

  /**
   * @param {Float32Array[][]} inputs
   * @param {Float32Array[][]} outputs
   */
  process(inputs, outputs) {
    const start = this.#filled;
    for (let side = 0; side < this.#chunks.length; side++) {
      // An idle source has no channels, but the model steps only on input, so silence must still be sent.
      this.#resamplers[side].write(inputs[side][0] ?? outputs[0][0]);
      this.#filled = this.#resamplers[side].read(this.#chunks[side], start);
    }
    if (this.#filled === CHUNK_SAMPLES) {
      this.port.postMessage(this.#chunks);
      this.#filled = 0;
    }
    return true;
  }
}

registerProcessor("capture", CaptureProcessor);
