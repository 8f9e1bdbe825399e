import { Jitter } from "./jitter.js";
import { OrderedDecoder } from "./opus.js";
import { fromBase64, fromPcm16, OPUS, PCM16 } from "./wire.js";

/** @import { ClientEvent } from "./index.js" */
/** @import { Message } from "./link.js" */

/** Turns the server's messages into events, in their order. It numbers the replies, and silences a flushed one. */
export class EventReader {
  decodesOpus = false;
  #onEvent;
  #ordered = new OrderedDecoder((event) => this.#emit(event));
  #jitter = new Jitter();
  #reply = 0;
  #inReply = false;
  #flushedReply = 0;

  /** @param {(event: ClientEvent) => void} onEvent */
  constructor(onEvent) {
    this.#onEvent = onEvent;
  }

  /** The latest reply, or 0 if that has been flushed. */
  get stoppableReply() {
    return this.#reply > this.#flushedReply ? this.#reply : 0;
  }

  /** @param {ClientEvent} event follows any speech that is still being decoded */
  pass(event) {
    this.#ordered.pass(event);
  }

  /** Drops that speech, and lets the events behind it go. */
  reset() {
    this.#ordered.reset();
  }

  /** @param {Message} message */
  read(message) {
    const ordered = this.#ordered;
    switch (message.type) {
      case "frame":
        return this.#receiveFrame(message);
      case "response.output.delta":
        if ("chunk_index" in message) this.#jitter.add(transitMs(message));
        return this.#receiveDelta(message);
      case "input.transcript":
        return this.#receiveTranscript(message);
      case "response.tool_call":
        return ordered.pass({
          type: "tool_call",
          id: message.tool_call_id,
          name: message.name,
          arguments: message.arguments,
        });
      case "playback.lead": {
        const ms = message.lead_ms + this.#jitter.allowanceMs(transitMs(message));
        return ordered.pass({ type: "lead", reply: this.#unwrap(message.reply), ms });
      }
      case "playback.duck":
        return ordered.pass({ type: "duck", reply: this.#unwrap(message.reply) });
      case "playback.unduck":
        return ordered.pass({ type: "unduck", reply: this.#unwrap(message.reply) });
      case "playback.buffered":
        return ordered.pass({ type: "buffered", reply: this.#enter(message.reply), ms: message.audio_ms });
      case "playback.progress": {
        const { reply, played_ms: ms, playing } = message;
        return ordered.pass({ type: "played", reply: this.#unwrap(reply), ms, playing });
      }
      case "playback.flush":
        return this.flush(this.#unwrap(message.reply));
      case "response.truncated":
        return ordered.pass({
          type: "truncated",
          reply: this.#unwrap(message.reply),
          text: message.text ?? "",
        });
      case "session.warning":
        return ordered.pass({ type: "warning", code: message.code, message: message.message });
    }
  }

  /** @param {Message} transcript */
  #receiveTranscript({ item_id: item, text, before }) {
    const reply = before?.response_id && this.#unwrap(before.reply);
    const place = before && { before: { reply, text: before.text } };
    this.#ordered.pass({ type: "transcript", item, text: text ?? "", ...place });
  }

  /** @param {Message} frame */
  #receiveFrame({ kind, reply, body }) {
    // A flushed reply's packets are decoded too, since each packet builds on the one before.
    if (kind === OPUS && this.decodesOpus) this.#ordered.decode(this.#enter(reply), body);
    else if (kind === PCM16) this.#receiveSound(reply, () => fromPcm16(body));
    else this.warnUnreadable();
  }

  /** @param {Message} delta */
  #receiveDelta({
    kind,
    text,
    audio,
    reply,
    metrics,
    incomplete,
    before,
    chunk_index: unit = null,
    chunk_usage: first,
  }) {
    if (kind === "text" && text) {
      const place = before && { before: { text: before.text } };
      this.#ordered.pass({ type: "text", reply: this.#enter(reply), text, ...place });
    } else if (kind === "audio") this.#receiveSound(reply, () => new Float32Array(fromBase64(audio)));
    // Any listen will do: other servers of this protocol do not mark the one that ends a turn.
    else if (kind === "listen") this.#endReply(incomplete === true);
    if (metrics && first) this.#ordered.pass({ type: "metrics", unit, metrics });
  }

  /**
   * @param {number | null | undefined} reply
   * @param {() => Float32Array} read
   */
  #receiveSound(reply, read) {
    let samples;
    try {
      samples = read();
    } catch {
      return this.warnUnreadable();
    }
    this.#ordered.pass({ type: "audio", reply: this.#enter(reply), samples });
  }

  /** @param {number | null | undefined} wireReply of some text or sound; a server without extensions has none */
  #enter(wireReply) {
    const reply = this.#unwrap(wireReply ?? this.#reply + (this.#inReply ? 0 : 1));
    if (reply > this.#reply) {
      this.#endReply();
      this.#reply = reply;
      this.#inReply = true;
    }
    return reply;
  }

  /** @param {number} wireReply becomes the nearest number that does not wrap */
  #unwrap(wireReply) {
    return this.#reply + (((wireReply - this.#reply) << 16) >> 16);
  }

  #endReply(incomplete = false) {
    if (!this.#inReply) return;
    this.#inReply = false;
    this.#ordered.pass({ type: "reply_end", reply: this.#reply, incomplete });
  }

  /** @param {number} reply whose flush overtakes the decoder, since all that it overtakes is dropped */
  flush(reply) {
    if (reply <= this.#flushedReply) return;
    this.#flushedReply = reply;
    this.#emit({ type: "flush", reply });
  }

  /** @param {ClientEvent} event */
  #emit(event) {
    const flushed = "reply" in event && event.reply <= this.#flushedReply;
    if (!(flushed && ["text", "audio", "buffered", "duck"].includes(event.type))) this.#onEvent(event);
  }

  warnUnreadable() {
    this.#emit({
      type: "warning",
      code: "bad_event",
      message: "A message from the server could not be read.",
    });
  }
}

/** @param {Message} message without its time of sending gives NaN, which `Jitter` ignores */
function transitMs(message) {
  return performance.now() - 1000 * message.server_send_ts;
}
