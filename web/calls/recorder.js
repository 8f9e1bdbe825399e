import { interleave } from "../audio/wav.js";
import { INPUT_RATE } from "../client/rates.js";

/** @import { AudioPiece, CallStore, StoredCall } from "./store.js" */

export const MAX_CALL_AUDIO_MINUTES = 60; // 230 MB
const MAX_FRAMES = MAX_CALL_AUDIO_MINUTES * 60 * INPUT_RATE;
const NOTICE_FRAMES = 2 * 60 * INPUT_RATE;
const PIECE_FRAMES = 2 * INPUT_RATE; // what a crash can lose
const LAST_TRIES = 5;
const RETRY_MS = 2000;

/** @typedef {"unavailable" | "full" | "audio_limit" | "deleted"} Problem */

/**
 * @typedef {object} RecorderOwner
 * @property {CallStore} store
 * @property {boolean} keeping
 * @property {(problem: Problem) => void} onProblem
 */

/** Writes one call to the store as it goes on, and holds in memory whatever the store has not taken. */
export class Recorder {
  /** @type {AudioPiece[]} */
  pending = [];
  deleted = false;
  /** Whether the store has all of it. */
  stored = false;
  #owner;
  #facts;
  #readTurns;
  #updated = Date.now();
  /** @type {Int16Array<ArrayBuffer>[]} */
  #chunks = [];
  #frames = 0;
  #audioFrames = 0;
  #pieceStart = 0;
  #live = true;
  #known = false;
  #audioFits = true;
  #wordsRefused = false;
  #changed = false;
  /** @type {Promise<void> | undefined} */
  #writing;
  /** @type {Set<Problem>} */
  #told = new Set();

  /**
   * @param {RecorderOwner} owner
   * @param {{conversation?: string, transcribed: boolean}} facts
   * @param {() => StoredCall["turns"]} readTurns
   */
  constructor(owner, { conversation, transcribed }, readTurns) {
    const id = crypto.randomUUID();
    this.#owner = owner;
    this.#facts = { id, conversation: conversation ?? id, began: Date.now(), transcribed };
    this.#readTurns = readTurns;
  }

  get conversation() {
    return this.#facts.conversation;
  }

  /** @returns {StoredCall} */
  get call() {
    return {
      ...this.#facts,
      updated: this.#updated,
      seconds: this.#frames / INPUT_RATE,
      audioSeconds: this.#audioFrames / INPUT_RATE,
      turns: this.#readTurns(),
    };
  }

  /**
   * @param {Float32Array} caller
   * @param {Float32Array} assistant
   */
  addSound(caller, assistant) {
    if (this.deleted) return;
    this.#frames += caller.length;
    if (this.#frames <= MAX_FRAMES) {
      this.#chunks.push(interleave(caller, assistant));
      this.#audioFrames = this.#frames;
    }
    if (this.#frames > MAX_FRAMES - NOTICE_FRAMES) this.#tell("audio_limit");
    if (this.#frames % PIECE_FRAMES < caller.length) void this.flush();
  }

  /** Saves the latest sound too. */
  flush() {
    if (this.#chunks.length) {
      this.pending.push({ call: this.#facts.id, start: this.#pieceStart, pcm16: new Blob(this.#chunks) });
      this.#chunks = [];
      this.#pieceStart = this.#audioFrames;
    }
    return this.save();
  }

  /** A store that has just refused audio refuses words too for a moment, and no later change would bring them. */
  async finish() {
    this.#live = false;
    await this.flush();
    for (let tries = 0; this.#wordsRefused && tries < LAST_TRIES; tries++) {
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      await this.save();
    }
  }

  /** Changes that come during a write share the next one. */
  save() {
    this.#updated = Date.now();
    this.#changed = true;
    this.stored = false;
    this.#writing ??= this.#writeChanges().finally(() => {
      this.#writing = undefined;
    });
    return this.#writing;
  }

  dropAudio() {
    this.pending = [];
    this.#chunks = [];
    this.#audioFrames = 0;
  }

  delete() {
    this.deleted = true;
    this.dropAudio();
    if (this.#live) this.#tell("deleted");
  }

  async #writeChanges() {
    while (this.#changed && !this.deleted && this.#owner.keeping) {
      this.#changed = false;
      const pieces = this.#audioFits ? [...this.pending] : [];
      const storedFrames = this.pending[pieces.length]?.start ?? this.#pieceStart;
      try {
        const call = { ...this.call, audioSeconds: storedFrames / INPUT_RATE };
        if (!(await this.#owner.store.write(call, pieces, this.#known))) return this.delete();
        this.#known = true;
        this.#wordsRefused = false;
        this.pending.splice(0, pieces.length);
        this.stored = !this.#changed && !this.pending.length;
      } catch (error) {
        this.#tell(error instanceof Error && error.name === "QuotaExceededError" ? "full" : "unavailable");
        this.#wordsRefused = true;
        // The words may still fit.
        this.#changed ||= pieces.length > 0;
        this.#audioFits &&= pieces.length === 0;
      }
    }
  }

  /** @param {Problem} problem */
  #tell(problem) {
    if (!this.#told.has(problem)) this.#owner.onProblem(problem);
    this.#told.add(problem);
  }
}
