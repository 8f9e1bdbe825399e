// Opus through WebCodecs, whose coders answer later, in order.

import { INPUT_RATE, OUTPUT_RATE } from "./rates.js";
import { Resampler } from "./resampler.js";

/** @import { ClientEvent } from "./index.js" */

export const PACKET_MS = 40;
const MAX_UNENCODED_CHUNKS = 100;
const MAX_WAITING_EVENTS = 2000;
const STUCK_MS = 3000;

const ENCODING = {
  codec: "opus",
  sampleRate: INPUT_RATE,
  numberOfChannels: 1,
  bitrate: 24_000,
  opus: { frameDuration: PACKET_MS * 1000 },
};
const DECODING = { codec: "opus", sampleRate: OUTPUT_RATE, numberOfChannels: 1 };

/** The best format that this runtime has for each direction. */
export async function bestFormats() {
  /** @param {PromiseSettledResult<{supported?: boolean} | undefined>} answer */
  const format = (answer) => (answer.status === "fulfilled" && answer.value?.supported ? "opus" : "pcm16");
  const [input, output] = await Promise.allSettled([
    globalThis.AudioEncoder?.isConfigSupported(ENCODING),
    globalThis.AudioDecoder?.isConfigSupported(DECODING),
  ]);
  return { input: format(input), output: format(output) };
}

export class OpusEncoder {
  #encoder;
  #samples = 0;

  /** @param {(packet: Uint8Array) => void} onPacket */
  constructor(onPacket) {
    this.#encoder = new AudioEncoder({
      output(chunk) {
        const packet = new Uint8Array(chunk.byteLength);
        chunk.copyTo(packet);
        onPacket(packet);
      },
      error() {}, // it closes the encoder, which `encode` reports
    });
    this.#encoder.configure(ENCODING);
  }

  /**
   * @param {Float32Array} samples at `INPUT_RATE`
   * @returns {boolean} false from when the encoder has failed or fallen far behind
   */
  encode(samples) {
    if (this.#encoder.encodeQueueSize > MAX_UNENCODED_CHUNKS) this.close();
    if (this.#encoder.state === "closed") return false;
    const sound = new AudioData({
      format: "f32-planar",
      sampleRate: INPUT_RATE,
      numberOfChannels: 1,
      numberOfFrames: samples.length,
      timestamp: Math.round((this.#samples * 1e6) / INPUT_RATE),
      data: /** @type {Float32Array<ArrayBuffer>} */ (samples),
    });
    this.#samples += samples.length;
    this.#encoder.encode(sound);
    sound.close();
    return true;
  }

  close() {
    if (this.#encoder.state !== "closed") this.#encoder.close();
  }
}

/** Decodes packets, and holds back the events behind them, so that a reply cannot end before its last sound. */
export class OrderedDecoder {
  #emit;
  /** @type {AudioDecoder | null} */
  #decoder = null;
  /** @type {Resampler | undefined} */
  #resampler;
  /** @type {(ClientEvent | number)[]} a number stands for a packet of that reply, and always comes first */
  #waiting = [];
  #packets = 0;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #watchdog;

  /** @param {(event: ClientEvent) => void} emit */
  constructor(emit) {
    this.#emit = emit;
  }

  /** @param {ClientEvent} event */
  pass(event) {
    if (this.#waiting.length) this.#wait(event);
    else this.#emit(event);
  }

  /**
   * @param {number} reply
   * @param {ArrayBuffer} packet
   */
  decode(reply, packet) {
    if (!this.#decoder) {
      this.#decoder = new AudioDecoder({
        output: (sound) => this.#deliver(sound),
        error: () => this.#skip(),
      });
      this.#decoder.configure(DECODING);
    }
    const timestamp = this.#packets++ * PACKET_MS * 1000;
    this.#decoder.decode(new EncodedAudioChunk({ type: "key", timestamp, data: packet }));
    this.#wait(reply);
  }

  /** Drops the undecoded packets and lets the other events go. A later packet starts a new decoder. */
  reset() {
    if (this.#decoder?.state === "configured") this.#decoder.close();
    this.#decoder = null;
    this.#waiting = this.#waiting.filter((item) => typeof item !== "number");
    this.#release();
  }

  #skip() {
    this.reset();
    this.#emit({ type: "warning", code: "bad_speech", message: "Some speech could not be decoded." });
  }

  /** @param {ClientEvent | number} item */
  #wait(item) {
    this.#waiting.push(item);
    if (this.#waiting.length > MAX_WAITING_EVENTS) this.#skip();
    else if (this.#waiting.length === 1) this.#release();
  }

  /** @param {AudioData} sound */
  #deliver(sound) {
    let samples = new Float32Array(sound.numberOfFrames);
    sound.copyTo(samples, { planeIndex: 0, format: "f32-planar" });
    // Some browsers decode at 48 kHz, whatever they are asked.
    if (sound.sampleRate !== OUTPUT_RATE) {
      this.#resampler ??= new Resampler(sound.sampleRate, OUTPUT_RATE);
      this.#resampler.write(samples);
      samples = new Float32Array(Math.ceil((samples.length * OUTPUT_RATE) / sound.sampleRate));
      samples = samples.slice(0, this.#resampler.read(samples));
    }
    sound.close();
    const [reply] = this.#waiting;
    if (typeof reply === "number") this.#waiting[0] = { type: "audio", reply, samples };
    this.#release();
  }

  #release() {
    while (typeof this.#waiting[0] === "object")
      this.#emit(/** @type {ClientEvent} */ (this.#waiting.shift()));
    clearTimeout(this.#watchdog);
    if (this.#waiting.length) this.#watchdog = setTimeout(() => this.#skip(), STUCK_MS);
  }
}
