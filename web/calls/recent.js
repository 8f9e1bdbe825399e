import { toWav } from "../audio/wav.js";
import { recall, remember, watch } from "../storage.js";
import { Recorder } from "./recorder.js";
import { CallStore } from "./store.js";

/** @import { StoredCall } from "./store.js" */

export const MAX_CONVERSATIONS = 20;
export const MAX_AUDIO_MINUTES = 120;
const PRUNE_MS = 60_000;

/**
 * @typedef {object} Conversation a call and those that continued it, which the user sees as one
 * @property {string} id
 * @property {StoredCall[]} calls oldest first
 * @property {StoredCall["turns"]} turns
 */

/** The calls on this device: those in the store, and those that only this page has. */
export class RecentCalls {
  store = new CallStore();
  /** Whether the store could be read the last time. */
  available = true;
  onProblem;
  #onChange;
  /** @type {Set<Recorder>} of calls that are live, or not wholly in the store */
  #recorders = new Set();
  #tabs = new BroadcastChannel("duplex-server.calls");
  /** @type {boolean | undefined} a choice that the browser would not remember */
  #keeping;

  /**
   * @param {() => void} onChange by this tab or another
   * @param {(problem: import("./recorder.js").Problem) => void} onProblem
   */
  constructor(onChange, onProblem) {
    this.#onChange = onChange;
    this.onProblem = onProblem;
    this.#tabs.onmessage = ({ data }) => {
      if ("removed" in data) this.#release(data.removed);
      onChange();
    };
    watch("calls", onChange);
  }

  /** Whether calls are written to the store. */
  get keeping() {
    return this.#keeping ?? recall("calls").keep !== false;
  }

  set keeping(keep) {
    this.#keeping = remember("calls", { keep }) ? undefined : keep;
    this.#onChange();
  }

  /**
   * @param {ConstructorParameters<typeof Recorder>[1]} facts
   * @param {() => StoredCall["turns"]} readTurns
   * @param {AbortSignal} ending of the call
   */
  record(facts, readTurns, ending) {
    const recorder = new Recorder(this, facts, readTurns);
    this.#recorders.add(recorder);
    void recorder.save().then(() => this.#prune());
    const pruning = setInterval(() => this.#prune(), PRUNE_MS);
    ending.addEventListener("abort", async () => {
      clearInterval(pruning);
      await recorder.finish();
      if (recorder.stored || recorder.deleted) this.#recorders.delete(recorder);
      await this.#prune();
    });
    return recorder;
  }

  /** @returns {Promise<Conversation[]>} the latest first */
  async list() {
    // Taken first, since a recorder may finish and leave while the store is being read.
    const recorders = [...this.#recorders];
    const stored = await this.store.calls().catch(() => null);
    this.available = stored !== null;
    const held = recorders.filter(({ deleted }) => !deleted).map(({ call }) => call);
    return group([...(stored ?? []), ...held]);
  }

  /** @param {string | undefined} id */
  async find(id) {
    return (await this.list()).find((conversation) => conversation.id === id);
  }

  /**
   * @param {Conversation} conversation
   * @returns {Promise<Blob>} a WAV file of its calls, one after the other
   */
  async audio({ calls }) {
    const held = [...this.#recorders].flatMap(({ pending }) => pending);
    const sound = [];
    for (const { id } of calls) {
      const stored = this.available ? await this.store.audio(id) : [];
      const pieces = [...stored, ...held.filter(({ call }) => call === id)];
      sound.push(...new Map(pieces.map(({ start, pcm16 }) => [start, pcm16])).values());
    }
    return toWav(sound, 2);
  }

  /**
   * @param {string | null} id of a conversation, or null for all
   * @returns {Promise<boolean>} false if the store may still have it
   */
  async remove(id) {
    this.#release(id);
    const removing = id === null ? this.store.removeAll() : this.store.remove(id);
    const removed = await removing.then(
      () => true,
      () => !this.available,
    );
    this.#tabs.postMessage({ removed: id });
    this.#onChange();
    return removed;
  }

  /** A page that is kept for the back button must not show the next person what was not to be kept. */
  leave() {
    if (this.keeping) return;
    this.#release(null);
    this.#onChange();
  }

  /** @param {string | null} id */
  #release(id) {
    for (const recorder of this.#recorders) {
      if (id !== null && recorder.conversation !== id) continue;
      recorder.delete();
      this.#recorders.delete(recorder);
    }
  }

  async #prune() {
    const all = await this.list();
    const stored = group(await this.store.calls().catch(() => []));
    // Each is bounded by itself, so that a call which is not being kept pushes out none that is.
    const [held, kept] = [overLimits(all), overLimits(stored)];
    for (const recorder of this.#recorders) {
      if (held.conversations.includes(recorder.conversation)) this.#release(recorder.conversation);
      else if (held.audio.includes(recorder.call.id)) recorder.dropAudio();
    }
    await Promise.allSettled([
      ...kept.conversations.map((id) => this.store.remove(id)),
      ...kept.audio.map((id) => this.store.removeAudio(id)),
    ]);
    this.#tabs.postMessage({});
    this.#onChange();
  }
}

/**
 * @param {StoredCall[]} calls of two with one id, the later counts
 * @returns {Conversation[]} the latest first
 */
export function group(calls) {
  const distinct = [...new Map(calls.map((call) => [call.id, call])).values()];
  const ids = new Set(distinct.sort((a, b) => b.updated - a.updated).map((call) => call.conversation));
  return [...ids].map((id) => {
    const own = distinct.filter((call) => call.conversation === id).sort((a, b) => a.began - b.began);
    return { id, calls: own, turns: own.flatMap(({ turns }) => turns) };
  });
}

/**
 * @param {Conversation[]} conversations the latest first
 * @returns {{conversations: string[], audio: string[]}} those that must go, and the calls whose audio must
 */
export function overLimits(conversations) {
  const staying = conversations.slice(0, MAX_CONVERSATIONS).flatMap(({ calls }) => calls);
  let seconds = 0;
  const silenced = staying
    .sort((a, b) => b.updated - a.updated)
    .filter(({ audioSeconds }) => {
      seconds += audioSeconds;
      return audioSeconds > 0 && seconds > MAX_AUDIO_MINUTES * 60;
    });
  return {
    conversations: conversations.slice(MAX_CONVERSATIONS).map(({ id }) => id),
    audio: silenced.map(({ id }) => id),
  };
}
