// With a Blackman window these put the stop band (-74 dB) just under the lower rate's Nyquist frequency.
const HALF_WIDTH = 32; // samples at the lower rate
const CUTOFF = 0.455; // cycles per sample at the lower rate

/**
 * A streaming polyphase windowed-sinc resampler. The output does not depend on how the input is cut.
 *
 * Output sample n is the input at time n / toRate, readable once the filter's look-ahead (2 ms at 16 kHz) is
 * written. Positions are exact fractions, so a long call does not drift.
 */
export class Resampler {
  #phases;
  #stride;
  #taps;
  #filters;
  #input;
  #length;
  // The next output's window begins at input[start], and its centre lies phase / phases of a sample later.
  #start = 0;
  #phase = 0;

  /**
   * @param {number} fromRate
   * @param {number} toRate
   */
  constructor(fromRate, toRate) {
    const [from, to] = [Math.round(fromRate), Math.round(toRate)];
    const divisor = gcd(from, to);
    const scale = Math.min(1, to / from);
    this.#phases = to / divisor;
    this.#stride = from / divisor;
    this.#taps = 2 * Math.ceil(HALF_WIDTH / scale);
    this.#filters = designFilters(this.#phases, this.#taps, CUTOFF * scale);
    this.#input = new Float32Array(2 * this.#taps);
    this.#length = this.#taps / 2 - 1; // the silence before the first sample
  }

  /** @param {Float32Array} samples */
  write(samples) {
    this.#input.copyWithin(0, this.#start, this.#length);
    this.#length -= this.#start;
    this.#start = 0;
    const needed = this.#length + samples.length;
    if (needed > this.#input.length) {
      const larger = new Float32Array(2 * needed);
      larger.set(this.#input);
      this.#input = larger;
    }
    this.#input.set(samples, this.#length);
    this.#length = needed;
  }

  /**
   * Fills `output` from `offset` on, as far as the input allows.
   *
   * @param {Float32Array} output
   * @returns {number} the index after the last sample filled
   */
  read(output, offset = 0) {
    const input = this.#input;
    const filters = this.#filters;
    const taps = this.#taps;
    let filled = offset;
    while (filled < output.length && this.#start + taps <= this.#length) {
      const start = this.#start;
      const row = this.#phase * taps;
      let sum = 0;
      for (let tap = 0; tap < taps; tap++) sum += input[start + tap] * filters[row + tap];
      output[filled++] = sum;
      const position = this.#phase + this.#stride;
      this.#start += Math.floor(position / this.#phases);
      this.#phase = position % this.#phases;
    }
    return filled;
  }
}

/**
 * @param {number} phases
 * @param {number} taps
 * @param {number} cutoff in cycles per input sample
 * @returns {Float32Array} [phases, taps]
 */
function designFilters(phases, taps, cutoff) {
  const half = taps / 2;
  return Float32Array.from({ length: phases * taps }, (_, index) => {
    const distance = (index % taps) - (half - 1) - Math.floor(index / taps) / phases;
    const angle = (Math.PI * distance) / half;
    const window = 0.42 + 0.5 * Math.cos(angle) + 0.08 * Math.cos(2 * angle);
    if (distance === 0) return 2 * cutoff;
    return (window * Math.sin(2 * Math.PI * cutoff * distance)) / (Math.PI * distance);
  });
}

/**
 * @param {number} a
 * @param {number} b
 * @returns {number}
 */
function gcd(a, b) {
  return b === 0 ? a : gcd(b, a % b);
}
