// The voices that an engine with voice cloning can be given.

import { decodeClip, MAX_CLIP_SAMPLES } from "./audio/voice-clip.js";
import { fromBase64, fromPcm16, toBase64, toPcm16 } from "./client/wire.js";
import { recall, remember } from "./storage.js";

const STORED = "stored:";
const SHIPPED = new Map([
  ["cori", "Cori, British"],
  ["john", "John, American"],
]);

export class Voices {
  /** @type {string[]} the names of those that the server keeps */
  stored = [];
  /** @type {Float32Array | undefined} */
  #own = recallOwn();

  /** @returns {[id: string, name: string][]} */
  get choices() {
    /** @type {[string, string][]} */
    const own = this.#own ? [["own", "Your clip"]] : [];
    /** @type {[string, string][]} */
    const stored = this.stored.map((name) => [STORED + name, `${name}, on the server`]);
    return [["default", "The server's own"], ...stored, ...SHIPPED, ...own];
  }

  /** @param {string} id */
  hasClip(id) {
    return id === "own" || SHIPPED.has(id);
  }

  /**
   * @param {string} id
   * @returns {Promise<string | Float32Array | undefined>} as a call takes it; nothing if that voice has gone
   */
  async forCall(id) {
    return this.stored.find((name) => STORED + name === id) ?? this.clip(id);
  }

  /**
   * @param {Float32Array | undefined} samples
   * @returns {boolean} whether they will outlast this page
   */
  setOwn(samples) {
    this.#own = samples;
    return remember("voice", { pcm16: samples && toBase64(toPcm16(samples)) });
  }

  /**
   * @param {string} id
   * @returns {Promise<Float32Array | undefined>} nothing for the server's own
   */
  async clip(id) {
    if (id === "own") return this.#own;
    if (!SHIPPED.has(id)) return undefined;
    const response = await fetch(new URL(`voices/${id}.mp3`, import.meta.url));
    return decodeClip(await response.blob());
  }
}

function recallOwn() {
  const { pcm16 } = recall("voice");
  try {
    return typeof pcm16 === "string" ? fromPcm16(fromBase64(pcm16)).slice(0, MAX_CLIP_SAMPLES) : undefined;
  } catch {
    return undefined;
  }
}
