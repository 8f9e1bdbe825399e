import { binaryFrame, readFrame } from "./wire.js";

const TICK_MS = 1000;
// Counted in ticks and not read from a clock, so that a page that was busy or frozen does not blame the line.
const MAX_SILENT_TICKS = 3;
const MAX_OPENING_TICKS = 10;
const GRACE_MS = 30_000;
// Browsers delay a WebSocket by seconds after about 15 have failed, so attempts are saved for the last moments.
const RETRY_MS = [0, 250, 500, 1000, 2000, 2000, 2000, 2000, 3000];
const LAST_TRIES_FROM_MS = GRACE_MS - 2000;
const LAST_RETRY_MS = 500;
const FRESH_MS = 2000;
const MAX_KEPT_AUDIO_MS = GRACE_MS + 5000; // with what was sent before the cut was noticed
const MAX_KEPT_MESSAGES = 500; // this and the next leave audio aside
const MAX_KEPT_BYTES = 2 ** 20;

/** @typedef {Record<string, any>} Message a JSON event, or a binary frame under the type "frame" */

/**
 * @typedef {object} Keeping
 * @property {boolean} [perishable] it is not repeated once it is old
 * @property {number} [audioMs] it is always kept, and counts towards `audioBacklog`
 */

/**
 * @typedef {object} LinkListener
 * @property {(message: Message) => void} onMessage once for each, in order
 * @property {() => void} onUnreadable
 * @property {(connected: boolean) => void} onConnection of a call that can be resumed
 * @property {(code: string) => void} onLost for good
 */

/** One call's messages, over as many sockets as it takes. */
export class Link {
  #url;
  /** @type {string[]} */
  #protocols = [];
  #Socket;
  #listener;
  /** @type {WebSocket | null} */
  #socket = null;
  /** @type {"opening" | "open" | "resuming" | "closed"} */
  #state = "opening";
  /** @type {{session_id: string, resume_token: string} | null} */
  #ticket = null;
  #sentSeq = 0;
  #receivedSeq = 0;
  #acknowledgedSeq = 0;
  /** @type {{seq: number, data: string | Uint8Array<ArrayBuffer>, staleAt: number, audioMs: number}[]} */
  #kept = [];
  #keptAudioMs = 0;
  #heardAt = 0;
  #silentTicks = 0;
  #attempts = 0;
  #giveUpAt = 0;
  #ticker = setInterval(() => this.#tick(), TICK_MS);
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #retry;

  /**
   * @param {string} url
   * @param {typeof WebSocket} Socket
   * @param {LinkListener} listener
   */
  constructor(url, Socket, listener) {
    this.#url = url;
    this.#Socket = Socket;
    this.#listener = listener;
  }

  get bufferedBytes() {
    return this.#socket?.bufferedAmount ?? 0;
  }

  /** Whether what is sent is kept until the server has it. */
  get resumable() {
    return this.#ticket !== null;
  }

  /** The number of the latest message that was sent, and of the latest that the server has confirmed. */
  get progress() {
    return { sent: this.#sentSeq, acknowledged: this.#acknowledgedSeq };
  }

  /** The audio that the server has yet to acknowledge, as a share of what may be kept. */
  get audioBacklog() {
    return this.#keptAudioMs / MAX_KEPT_AUDIO_MS;
  }

  /** @param {string[]} protocols */
  open(protocols) {
    this.#protocols = protocols;
    if (this.#state === "opening") this.#dial(this.#url);
  }

  /**
   * @param {object} event
   * @param {Keeping} [keeping]
   * @returns {boolean} whether it was sent, or kept to be sent
   */
  send(event, keeping = {}) {
    const seq = ++this.#sentSeq;
    return this.#transmit(seq, JSON.stringify(this.#ticket ? { ...event, seq } : event), keeping);
  }

  /**
   * @param {number} kind
   * @param {ArrayBufferView} body
   * @param {Keeping} keeping
   */
  sendFrame(kind, body, keeping) {
    const seq = ++this.#sentSeq;
    return this.#transmit(seq, binaryFrame(kind, seq, body), keeping);
  }

  /**
   * Gives up on the present socket, and resumes on another if the call allows it.
   *
   * @param {boolean} [timedOut] so there has been a wait already
   */
  drop(timedOut = false) {
    this.#hangUp();
    if (!this.#ticket) return this.#lose(this.#state === "opening" ? "unreachable" : "dropped");
    const wasOpen = this.#state === "open";
    if (wasOpen) {
      this.#state = "resuming";
      this.#attempts = 0;
      this.#giveUpAt = Date.now() + GRACE_MS;
    }
    if (Date.now() > this.#giveUpAt) return this.#lose("dropped");
    const backoffMs = RETRY_MS[Math.min(this.#attempts++, RETRY_MS.length - 1)];
    const waitMs = timedOut ? 0 : Math.min(backoffMs, Math.max(this.#untilLastTriesMs, LAST_RETRY_MS));
    this.#retry = setTimeout(() => this.#dial(`${this.#url}&resume=1`), waitMs);
    if (wasOpen) this.#listener.onConnection(false);
  }

  close() {
    this.#state = "closed";
    this.#kept = [];
    clearInterval(this.#ticker);
    clearTimeout(this.#retry);
    this.#hangUp();
  }

  get #untilLastTriesMs() {
    return this.#heardAt + LAST_TRIES_FROM_MS - Date.now();
  }

  /** @param {string} url */
  #dial(url) {
    const socket = new this.#Socket(url, this.#protocols);
    this.#socket = socket;
    this.#silentTicks = 0;
    socket.binaryType = "arraybuffer";
    socket.onopen = () => {
      this.#silentTicks = 0;
      if (this.#ticket) this.#write({ type: "session.resume", ...this.#ticket, last_seq: this.#receivedSeq });
    };
    socket.onmessage = ({ data }) => this.#receive(data);
    // Node reports a refused connection with an error alone.
    socket.onclose = socket.onerror = () => this.drop();
  }

  #hangUp() {
    const socket = this.#socket;
    if (!socket) return;
    this.#socket = socket.onopen = socket.onmessage = socket.onclose = null;
    socket.onerror = () => {}; // the ws package throws an error that nothing listens to
    socket.close(1000);
  }

  /** @param {string} code */
  #lose(code) {
    this.close();
    this.#listener.onLost(code);
  }

  #tick() {
    const socket = this.#socket;
    if (!socket) return;
    this.#silentTicks++;
    // Without a ticket the server owes no heartbeat: a queue may be silent for long.
    const opening = socket.readyState !== socket.OPEN;
    const limit = this.#ticket ? MAX_SILENT_TICKS : opening ? MAX_OPENING_TICKS : Infinity;
    const lastTries = this.#ticket && opening && this.#untilLastTriesMs <= 0; // one that hangs must not use them up
    if (this.#silentTicks > limit || lastTries) this.drop(true);
    else if (this.#ticket && this.#state === "open")
      this.#write({ type: "session.ack", seq: this.#receivedSeq });
  }

  /** @param {string | ArrayBuffer} data */
  #receive(data) {
    this.#silentTicks = 0;
    this.#heardAt = Date.now();
    const message = parse(data);
    if (!message) return this.#listener.onUnreadable();
    if (this.#state === "resuming") return this.#finishResuming(message);
    this.#state = "open";
    if (message.type === "session.ack") return this.#forget(message.seq);
    if (message.type === "session.created" && message.resume_token) {
      this.#ticket = { session_id: message.session_id, resume_token: message.resume_token };
      this.#write({ type: "session.ack", seq: 0 }); // the server watches for a cut only from the first one
    }
    if (this.#ticket && message.seq) {
      if (message.seq <= this.#receivedSeq) return;
      this.#receivedSeq = message.seq;
    }
    this.#listener.onMessage(message);
  }

  /** @param {Message} message */
  #finishResuming(message) {
    // Any refusal will do: a server that is loading, or has another key, has been started anew.
    if (message.type === "error") return this.#lose("resume_failed");
    if (message.type !== "session.resumed" || !this.#ticket) return;
    this.#ticket.resume_token = message.resume_token;
    this.#state = "open";
    this.#write({ type: "session.ack", seq: this.#receivedSeq }); // which ends the old token
    this.#forget(message.last_seq);
    for (const { data } of this.#kept) this.#socket?.send(data);
    this.#listener.onConnection(true);
  }

  /** @param {number} acknowledgedSeq */
  #forget(acknowledgedSeq) {
    const now = Date.now();
    if (acknowledgedSeq > this.#acknowledgedSeq) this.#acknowledgedSeq = acknowledgedSeq;
    this.#kept = this.#kept.filter(({ seq, staleAt }) => seq > acknowledgedSeq && staleAt >= now);
    this.#keptAudioMs = this.#kept.reduce((sum, { audioMs }) => sum + audioMs, 0);
  }

  /**
   * @param {number} seq
   * @param {string | Uint8Array<ArrayBuffer>} data
   * @param {Keeping} keeping
   */
  #transmit(seq, data, keeping) {
    const kept = this.#ticket !== null && this.#state !== "closed" && this.#keep(seq, data, keeping);
    if (this.#state !== "open") return kept;
    this.#socket?.send(data);
    return true;
  }

  /**
   * @param {number} seq
   * @param {string | Uint8Array<ArrayBuffer>} data
   * @param {Keeping} keeping
   */
  #keep(seq, data, { perishable = false, audioMs = 0 }) {
    if (!audioMs) this.#forget(0);
    const kept = this.#kept;
    kept.push({ seq, data, staleAt: perishable ? Date.now() + FRESH_MS : Infinity, audioMs });
    this.#keptAudioMs += audioMs;
    if (audioMs) return true;
    const others = kept.filter((message) => !message.audioMs);
    let bytes = others.reduce((sum, message) => sum + message.data.length, 0);
    for (let count = others.length; count > MAX_KEPT_MESSAGES || bytes > MAX_KEPT_BYTES; count--) {
      // The oldest perishable one goes, or failing that (at index -1) the newcomer.
      const oldest = kept.findIndex(({ staleAt }) => staleAt < Infinity);
      bytes -= kept.splice(oldest, 1)[0].data.length;
    }
    return kept.at(-1)?.seq === seq;
  }

  /** @param {object} event one that has no number */
  #write(event) {
    this.#socket?.send(JSON.stringify(event));
  }
}

/**
 * @param {string | ArrayBuffer} data
 * @returns {Message | null}
 */
export function parse(data) {
  try {
    const message = typeof data === "string" ? JSON.parse(data) : { type: "frame", ...readFrame(data) };
    return typeof message.type === "string" ? message : null;
  } catch {
    return null;
  }
}
