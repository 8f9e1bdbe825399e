// The voices that an engine with voice cloning can be given.

import { decodeClip, MAX_CLIP_SAMPLES } from "./audio/voice-clip.js";
import { CallError } from "./call-error.js";
import { fromBase64, fromPcm16, toBase64, toPcm16 } from "./client/wire.js";
import { forget, recall, remember } from "./storage.js";

const FETCH_MS = 30_000;
const STORED = "stored:";
const SHIPPED = new Map([
  ["cori", "Cori, British"],
  ["john", "John, American"],
]);

export class Voices {
  /** @type {string[] | null} the names of those that the server keeps, if the page can list them */
  stored = null;
  /** @type {Float32Array | undefined} a clip that the browser would not store */
  #unsaved;

  /**
   * @param {string} chosen is among them even if it has gone
   * @returns {[id: string, name: string][]}
   */
  choices(chosen) {
    const stored = (this.stored ?? []).map((name) => STORED + name);
    const ids = new Set(["default", ...stored, ...SHIPPED.keys(), ...(this.#hasOwn ? ["own"] : []), chosen]);
    return [...ids].map((id) => {
      const place = this.isGone(id)
        ? ", no longer available"
        : id.startsWith(STORED)
          ? ", on the server"
          : "";
      return [id, nameOf(id) + place];
    });
  }

  /** @param {string} id */
  hasClip(id) {
    return id === "own" ? this.#hasOwn : SHIPPED.has(id);
  }

  /** @param {string} id */
  isGone(id) {
    if (id.startsWith(STORED)) return this.stored?.includes(nameOf(id)) === false;
    return id !== "default" && !this.hasClip(id);
  }

  get #hasOwn() {
    return Boolean(this.#unsaved ?? recall("voice").pcm16);
  }

  /**
   * @param {string} id
   * @returns {Promise<string | Float32Array | undefined>} as a call takes it; nothing if that voice has gone
   */
  async forCall(id) {
    if (this.isGone(id)) return undefined;
    return id.startsWith(STORED) ? nameOf(id) : this.clip(id);
  }

  /**
   * @param {Float32Array | undefined} samples
   * @returns {boolean} whether they will outlast this page
   */
  setOwn(samples) {
    forget("voice"); // or the last clip would come back if there is no room for this one
    const stored = !samples || remember("voice", { pcm16: toBase64(toPcm16(samples)) });
    this.#unsaved = stored ? undefined : samples;
    return stored;
  }

  /**
   * @param {string} id
   * @returns {Promise<Float32Array | undefined>} nothing for the server's own
   */
  async clip(id) {
    if (id === "own") return this.#unsaved ?? recallOwn();
    if (!SHIPPED.has(id)) return undefined;
    try {
      const signal = AbortSignal.timeout(FETCH_MS);
      const response = await fetch(new URL(`voices/${id}.mp3`, import.meta.url), { signal });
      return await decodeClip(await response.blob());
    } catch {
      throw new CallError("voice_unavailable");
    }
  }
}

/** @param {string} id */
export function nameOf(id) {
  if (id.startsWith(STORED)) return id.slice(STORED.length);
  return id === "default" ? "The server's own" : id === "own" ? "Your clip" : (SHIPPED.get(id) ?? id);
}

function recallOwn() {
  const { pcm16 } = recall("voice");
  try {
    return typeof pcm16 === "string" ? fromPcm16(fromBase64(pcm16)).slice(0, MAX_CLIP_SAMPLES) : undefined;
  } catch {
    return undefined;
  }
}
