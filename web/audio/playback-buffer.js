import { OUTPUT_RATE } from "../client/rates.js";

const SAMPLES_PER_MS = OUTPUT_RATE / 1000;
const DEFAULT_LEAD_SAMPLES = 250 * SAMPLES_PER_MS;
const MAX_LEAD_SAMPLES = 1000 * SAMPLES_PER_MS;
const JITTER_SAMPLES = 160 * SAMPLES_PER_MS;
const MARGIN_SAMPLES = 100 * SAMPLES_PER_MS;
const RECOVERY_SAMPLES = 50 * SAMPLES_PER_MS;
const FADE_SAMPLES = 15 * SAMPLES_PER_MS;
const CAPACITY_SAMPLES = 30 * OUTPUT_RATE;
const DUCKED_GAIN = 0.2;

/**
 * @typedef {{type: "lead", ms: number}
 *   | {type: "audio", reply: number, samples: Float32Array}
 *   | {type: "reply_end" | "duck" | "unduck" | "flush", reply: number}
 *   | {type: "hold", held: boolean}} PlayerCommand what the buffer's worklet takes
 */

/** @typedef {PlaybackBuffer["status"]} PlayerStatus */

/**
 * @typedef {object} Piece
 * @property {number} reply
 * @property {Float32Array} samples
 * @property {{arrival: number, wait: number} | null} entry set on a piece that follows silence, until it starts
 */

/**
 * Holds speech between its uneven arrival and the loudspeaker's even pace. Reading is its only clock.
 *
 * Speech arrives in real time, up to a second at once, so a fill level says little about safety: one piece passes
 * any threshold and still runs out just as the next is due. Instead each reply starts late by a *lead*, and plays
 * without a gap as long as no piece lags more than that behind the first. The server advises a lead. To that is
 * added what an underrun showed to be missing, which shrinks after each reply that had none.
 */
export class PlaybackBuffer {
  /** While true, playback stands still and loses nothing. */
  held = false;
  /** @type {Piece[]} */
  #pieces = [];
  #offset = 0;
  #queued = 0;
  #now = 0;
  #advisedSamples = DEFAULT_LEAD_SAMPLES;
  #addedSamples = 0;
  #openReply = 0;
  #duckedReply = 0;
  #flushedReply = 0;
  #playedReply = 0;
  #playedSamples = 0;
  #gaps = 0;
  #replyHadGap = false;
  #starvedSamples = 0;
  #gain = 1;
  #lastSample = 0;

  /** Whether a reply is under way, or its tail is still playing. */
  get playing() {
    return this.#openReply > 0 || this.#queued > 0;
  }

  /** `playedMs` counts the sound of `reply` that has been read, and none of the silence before or within it. */
  get status() {
    return {
      playing: this.playing,
      reply: this.#playedReply,
      playedMs: this.#playedSamples / SAMPLES_PER_MS,
      queuedMs: this.#queued / SAMPLES_PER_MS,
      leadMs: this.#leadSamples / SAMPLES_PER_MS,
      gaps: this.#gaps,
    };
  }

  /** @param {number} ms the advice for replies that have yet to begin */
  setLead(ms) {
    this.#advisedSamples = Math.min(Math.max(ms * SAMPLES_PER_MS, 0), MAX_LEAD_SAMPLES);
  }

  /**
   * @param {number} reply from 1, rising
   * @param {Float32Array} samples at `OUTPUT_RATE`, which the buffer keeps
   */
  push(reply, samples) {
    if (reply <= this.#flushedReply || !samples.length) return;
    let entry = null;
    if (reply !== this.#openReply) {
      entry = { arrival: this.#now, wait: this.#leadSamples };
      this.#replyHadGap = false;
    } else if (this.#starvedSamples > 0) {
      // Running dry counts only now: had the reply ended instead, nothing would have been missing.
      this.#learnFromGap();
      // The gap has itself delayed the rest of this reply, so only the margin is still owed.
      entry = { arrival: this.#now, wait: MARGIN_SAMPLES };
    }
    this.#pieces.push({ reply, samples, entry });
    this.#queued += samples.length;
    this.#openReply = reply;
    this.#starvedSamples = 0;
    while (this.#queued > CAPACITY_SAMPLES) this.#dropOldest(); // in a live call that is worth least
  }

  /** @param {number} reply of which no more will come; what is queued plays out */
  end(reply) {
    if (reply !== this.#openReply) return;
    if (!this.#replyHadGap) this.#addedSamples = Math.max(this.#addedSamples - RECOVERY_SAMPLES, 0);
    this.#openReply = 0;
  }

  /** @param {number} reply to play softly, with those before it; 0 for none */
  duck(reply) {
    this.#duckedReply = reply;
  }

  /** @param {number} reply to drop, with those before it and whatever still comes of them */
  flush(reply) {
    if (reply <= this.#flushedReply) return;
    this.#flushedReply = reply;
    if (this.#openReply <= reply) this.#openReply = 0;
    const sounding = this.#pieces[0]?.reply <= reply && !this.#pieces[0].entry && this.#gain > 0;
    const tail = sounding ? this.#fadedTail() : null;
    while (this.#pieces[0]?.reply <= reply) this.#dropOldest();
    if (tail) {
      this.#pieces.unshift(tail);
      this.#queued += tail.samples.length;
    }
  }

  /** @param {Float32Array} output is always filled, with silence where there is no speech */
  read(output) {
    for (let i = 0; i < output.length; i++) {
      const piece = this.#pieces[0];
      if (piece && this.#mayPlay(piece)) {
        this.#lastSample = this.#take(piece);
      } else {
        // A jump to zero would click.
        const step = Math.min(Math.abs(this.#lastSample), 1 / FADE_SAMPLES);
        this.#lastSample -= Math.sign(this.#lastSample) * step;
        if (!piece && this.#openReply && !this.held) this.#starvedSamples++;
        this.#gain = 0;
      }
      if (!this.held) this.#now++;
      output[i] = this.#lastSample;
    }
  }

  get #leadSamples() {
    return Math.min(this.#advisedSamples + this.#addedSamples, MAX_LEAD_SAMPLES);
  }

  #learnFromGap() {
    this.#gaps++;
    this.#replyHadGap = true;
    // No lead would have covered an outage, such as a reconnection, so it must not slow the replies that follow.
    if (this.#starvedSamples > MAX_LEAD_SAMPLES) return;
    const needed = this.#addedSamples + this.#starvedSamples + MARGIN_SAMPLES;
    this.#addedSamples = Math.min(needed, MAX_LEAD_SAMPLES - this.#advisedSamples);
  }

  /** @param {Piece} piece */
  #mayPlay({ reply, entry }) {
    if (!entry) return !this.held || this.#gain > 0;
    const waited = this.#now - entry.arrival;
    // The packets of one piece can be parted on the way, and a short lead alone would not bridge that.
    const safe = reply !== this.#openReply || waited + this.#queued >= JITTER_SAMPLES;
    return !this.held && waited >= entry.wait && safe;
  }

  /** @param {Piece} piece */
  #take(piece) {
    const target = this.held ? 0 : piece.reply <= this.#duckedReply ? DUCKED_GAIN : 1;
    if (piece.reply !== this.#playedReply) {
      this.#playedReply = piece.reply;
      this.#playedSamples = 0;
      this.#gain = target; // a reply starts from silence by itself, and a fade would blunt its first sound
    }
    piece.entry = null;
    const distance = target - this.#gain;
    const near = Math.abs(distance) <= 1 / FADE_SAMPLES;
    this.#gain = near ? target : this.#gain + Math.sign(distance) / FADE_SAMPLES;
    const sample = piece.samples[this.#offset++] * this.#gain;
    this.#queued--;
    this.#playedSamples++;
    if (this.#offset === piece.samples.length) this.#dropOldest();
    return sample;
  }

  /** @returns {Piece} what would have been played next, dying away */
  #fadedTail() {
    const [{ reply, samples }, next] = this.#pieces;
    const ahead = [...samples.subarray(this.#offset, this.#offset + FADE_SAMPLES)];
    if (next?.reply === reply) ahead.push(...next.samples.subarray(0, FADE_SAMPLES - ahead.length));
    return { reply, samples: Float32Array.from(ahead, (x, i) => x * (1 - i / FADE_SAMPLES)), entry: null };
  }

  #dropOldest() {
    this.#queued -= this.#pieces[0].samples.length - this.#offset;
    this.#pieces.shift();
    this.#offset = 0;
  }
}
