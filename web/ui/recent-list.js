import { MAX_AUDIO_MINUTES, MAX_CONVERSATIONS } from "../calls/recent.js";
import { MAX_CALL_AUDIO_MINUTES } from "../calls/recorder.js";
import { toText } from "../calls/transcript.js";
import { control, dialog, download, element, setText } from "./dom.js";
import { clockTime } from "./explain.js";
import { paragraphOf } from "./turns.js";

/** @import { Conversation } from "../calls/recent.js" */

const TITLE_CHARACTERS = 120;
const LIMITS =
  `The last ${MAX_CONVERSATIONS} calls are kept, with all their words and their first ${MAX_CALL_AUDIO_MINUTES} ` +
  `minutes of audio. Beyond ${MAX_AUDIO_MINUTES} minutes in all, the oldest lose their audio. ` +
  "Anyone who uses this browser can open them.";
const NOT_KEEPING = "New calls last only until you leave this page.";
const UNAVAILABLE = "This browser's storage cannot be used, so calls last only until you leave this page.";

/** The drawer of recent calls. */
export class RecentList {
  #recent;
  #onContinue;
  #warn;
  #requests = 0;

  /**
   * @param {import("../calls/recent.js").RecentCalls} recent
   * @param {(conversation: Conversation) => void} onContinue
   * @param {(message: string) => void} warn
   */
  constructor(recent, onContinue, warn) {
    this.#recent = recent;
    this.#onContinue = onContinue;
    this.#warn = warn;
    element("show-recent").addEventListener("click", () => this.show());
    element("recent").addEventListener("close", () => element("recent-list").replaceChildren());
    element("keep-calls").addEventListener("input", () => {
      recent.keeping = control("keep-calls").checked;
    });
    element("delete-all").addEventListener("click", () => this.#remove(null));
    // The question may open under the second half of a double tap.
    element("confirm-yes").addEventListener("click", (event) => event.detail === 2 && event.preventDefault());
  }

  /** @returns {Promise<Conversation[] | undefined>} nothing if a later request has overtaken this one */
  async show() {
    const request = ++this.#requests;
    control("keep-calls").checked = this.#recent.keeping;
    const conversations = await this.#recent.list();
    if (request !== this.#requests) return undefined;
    const { keeping, available } = this.#recent;
    const kept = `Your last ${MAX_CONVERSATIONS} calls stay on this device, with up to ${MAX_CALL_AUDIO_MINUTES} minutes of audio each.`;
    setText("kept-note", !available ? UNAVAILABLE : keeping ? kept : NOT_KEEPING);
    setText("recent-limits", keeping ? LIMITS : NOT_KEEPING);
    setText("recent-problem", available ? "" : UNAVAILABLE);
    element("delete-all").hidden = available && !conversations.length;
    if (dialog("recent").open) this.#showList(conversations);
    return conversations;
  }

  /**
   * @param {string | undefined} id of a conversation, which is read anew since it may still be growing
   * @param {"text" | "audio"} part
   */
  async save(id, part) {
    const conversation = await this.#recent.find(id);
    if (!conversation) return;
    const { calls, turns } = conversation;
    const name = `duplex-call-${fileTime(calls[0].began)}`;
    if (part === "text") {
      return download(`${name}.txt`, new Blob([toText(turns)], { type: "text/plain;charset=utf-8" }));
    }
    try {
      download(`${name}.wav`, await this.#recent.audio(conversation));
      if (describeAudio(conversation)) this.#warn(`This call has ${describeAudio(conversation)}.`);
    } catch {
      this.#warn("The browser could not read the call's audio.");
    }
  }

  /** @param {Conversation[]} conversations */
  #showList(conversations) {
    const list = element("recent-list");
    // Entries that stay are left in place, so that a reader keeps the focus and the scroll position.
    const entries = new Map([...list.querySelectorAll("details")].map((entry) => [entry.dataset.id, entry]));
    for (const [id, entry] of entries) if (!conversations.some((each) => each.id === id)) entry.remove();
    conversations.forEach((conversation, i) => {
      const entry = entries.get(conversation.id) ?? newEntry(conversation.id);
      if (!entry.isConnected) list.insertBefore(entry, list.children[i] ?? null);
      this.#fill(entry, conversation);
    });
  }

  /**
   * @param {HTMLDetailsElement} entry
   * @param {Conversation} conversation
   */
  #fill(entry, conversation) {
    const { id, calls, turns } = conversation;
    const [title, facts] = entry.querySelectorAll("summary span");
    const began = new Date(calls[0].began).toLocaleString(undefined, {
      dateStyle: "medium",
      timeStyle: "short",
    });
    const first = turns.find(({ side }) => side === "caller") ?? turns[0];
    title.textContent = (first?.text || first?.unheard)?.slice(0, TITLE_CHARACTERS) ?? "No words";
    const length = clockTime(total(conversation, "seconds"));
    facts.textContent = [began, length, describeAudio(conversation)].filter(Boolean).join(" · ");
    const showTurns = () =>
      entry.querySelector(".turns")?.replaceChildren(...(entry.open ? turns : []).map(paragraphOf));
    entry.ontoggle = showTurns;
    showTurns();

    const [resume, remove, text, audio] = entry.querySelectorAll("button");
    resume.disabled = document.body.classList.contains("in-call") || control("call").disabled;
    resume.onclick = () => {
      dialog("recent").close();
      this.#onContinue(conversation);
    };
    remove.onclick = () => this.#remove(id);
    text.onclick = () => this.save(id, "text");
    audio.onclick = () => this.save(id, "audio");
    audio.disabled = total(conversation, "audioSeconds") === 0;
  }

  /** @param {string | null} id or null for all */
  #remove(id) {
    const confirm = dialog("confirm");
    setText(
      "confirm-question",
      `Delete the words and audio of ${id ? "this call" : "all calls"} from this device?`,
    );
    confirm.returnValue = "";
    confirm.onclose = async () => {
      if (confirm.returnValue !== "yes" || (await this.#recent.remove(id))) return;
      this.#warn("The browser has not deleted it. Close this page's other tabs, and try again.");
    };
    confirm.showModal();
  }
}

/** @param {string} id */
function newEntry(id) {
  const template = /** @type {HTMLTemplateElement} */ (element("recent-call"));
  const entry = /** @type {HTMLDetailsElement} */ (
    document.importNode(template.content, true).firstElementChild
  );
  entry.dataset.id = id;
  return entry;
}

/**
 * @param {Conversation} conversation
 * @param {"seconds" | "audioSeconds"} field
 */
function total({ calls }, field) {
  return calls.reduce((sum, call) => sum + call[field], 0);
}

/**
 * @param {Conversation} conversation
 * @returns {string} nothing if it has all its audio, but for the moments that a crash loses
 */
function describeAudio(conversation) {
  const seconds = total(conversation, "audioSeconds");
  if (conversation.calls.every((call) => call.seconds - call.audioSeconds < 3)) return "";
  return seconds ? `only ${clockTime(seconds)} of audio` : "no audio";
}

/** @param {number} ms as local time, such as 2026-01-02-0304 */
function fileTime(ms) {
  const local = new Date(ms - new Date(ms).getTimezoneOffset() * 60_000);
  return local.toISOString().slice(0, 16).replace("T", "-").replace(":", "");
}
