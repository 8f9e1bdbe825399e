import { parse } from "./link.js";

/** @import { LinkListener } from "./link.js" */

const REQUEST_MS = 10_000;
const ICE_MS = { direct: 5000, relayed: 8000 };
const OPENING_MS = 10_000; // the server waits no longer for the first message
const GRACE_MS = 10_000;
const CLOSING_MS = 1000;
const PIECE = /[\s\S]{1,16000}/gu; // of up to four bytes each, and a message may have 64 KiB
const PICTURE_SIDE = 640;
const VIDEO = { maxFramerate: 5, maxBitrate: 1_000_000 }; // the server keeps one frame a second

/**
 * @typedef {object} PeerEvents
 * @property {(track: MediaStreamTrack) => void} onTrack
 * @property {(reason: string) => void} onBlocked the call has not reached the server, and holds nothing there
 */

/** One call's messages and tracks over WebRTC. The client uses it as it does a `Link`. */
export class PeerLink {
  resumable = false;
  progress = { sent: 0, acknowledged: 0 };
  #listener;
  /** @type {"opening" | "open" | "interrupted" | "closed"} */
  #state = "opening";
  /** @type {RTCPeerConnection | undefined} */
  #connection;
  /** @type {RTCDataChannel | undefined} */
  #channel;
  /** @type {Partial<Record<"audio" | "video", RTCRtpSender>>} */
  #senders = {};
  #joined = "";
  #requests = new AbortController();
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #deadline;

  /** @param {LinkListener & PeerEvents} listener */
  constructor(listener) {
    this.#listener = listener;
  }

  get bufferedBytes() {
    return this.#channel?.bufferedAmount ?? 0;
  }

  /**
   * @param {URL} url of the route for offers
   * @param {string} [key]
   */
  open(url, key) {
    this.#connect(url, key ? { Authorization: `Bearer ${key}` } : {}).catch((error) =>
      this.#drop(error.message),
    );
  }

  /**
   * @param {object} event
   * @returns {boolean} whether it was taken. The channel repeats it until it arrives
   */
  send(event) {
    if (this.#state === "closed" || this.#channel?.readyState !== "open") return false;
    const pieces = JSON.stringify(event).match(PIECE) ?? [];
    for (const [index, piece] of pieces.entries()) {
      this.#channel.send(pieces.length === 1 ? piece : (index < pieces.length - 1 ? "+" : "=") + piece);
    }
    this.progress.sent++;
    return true;
  }

  /**
   * @param {"audio" | "video"} kind
   * @param {MediaStreamTrack | null} track
   */
  async sendTrack(kind, track) {
    const sender = this.#senders[kind];
    if (!sender || this.#state === "closed") return;
    await sender.replaceTrack(track);
    if (!track || kind === "audio") return;
    const { width = 0, height = 0 } = track.getSettings();
    const parameters = sender.getParameters();
    parameters.degradationPreference = "maintain-resolution";
    parameters.encodings[0].scaleResolutionDownBy = Math.max(1, width / PICTURE_SIDE, height / PICTURE_SIDE);
    await sender.setParameters(parameters);
  }

  close() {
    if (this.#state === "closed") return;
    this.#state = "closed";
    this.#requests.abort();
    clearTimeout(this.#deadline);
    const [connection, channel] = [this.#connection, this.#channel];
    if (channel?.readyState !== "open") return connection?.close();
    // Closing the connection at once would drop the last messages.
    for (const sender of Object.values(this.#senders)) void sender.replaceTrack(null);
    channel.onclose = () => connection?.close();
    setTimeout(() => connection?.close(), CLOSING_MS);
    channel.close();
  }

  /**
   * @param {URL} url
   * @param {Record<string, string>} headers
   */
  async #connect(url, headers) {
    if (!globalThis.RTCPeerConnection) throw new Error("This runtime has no WebRTC.");
    this.#dropAfter(REQUEST_MS, "The server did not answer the offer.");
    const { signal } = this.#requests;
    const listed = await fetch(new URL("ice_servers", url), { headers, signal });
    const iceServers = listed.ok ? (await listed.json()).ice_servers : []; // the offer's refusal will say more
    signal.throwIfAborted();
    const connection = this.#create(iceServers);
    // There is no need to gather candidates first, since the server learns our address from our checks.
    await connection.setLocalDescription();
    const body = connection.localDescription?.sdp;
    const sdp = { "Content-Type": "application/sdp" };
    const response = await fetch(url, { method: "POST", headers: { ...headers, ...sdp }, body, signal });
    if (!response.ok) {
      const refusal = await response.json().catch(() => null);
      throw new Error(refusal?.error?.message ?? `The offer was answered with ${response.status}.`);
    }
    const answer = await response.text();
    signal.throwIfAborted();
    this.#dropAfter(iceServers.length ? ICE_MS.relayed : ICE_MS.direct, "UDP did not get through.");
    await connection.setRemoteDescription({ type: "answer", sdp: answer });
  }

  /** @param {RTCIceServer[]} iceServers */
  #create(iceServers) {
    const connection = new RTCPeerConnection({ iceServers, bundlePolicy: "max-bundle" });
    this.#connection = connection;
    const audio = connection.addTransceiver("audio");
    const video = connection.addTransceiver("video", { direction: "sendonly", sendEncodings: [VIDEO] });
    this.#senders = { audio: audio.sender, video: video.sender };
    const channel = connection.createDataChannel("events");
    this.#channel = channel;
    channel.onopen = () => {
      if (this.#state !== "opening") return;
      clearTimeout(this.#deadline);
      this.#state = "open";
      this.send({ type: "session.join" });
      this.#listener.onTrack(audio.receiver.track);
    };
    channel.onmessage = ({ data }) => this.#receive(data);
    channel.onclose = () => this.#drop("The data channel closed.");
    connection.oniceconnectionstatechange = () => this.#follow(connection.iceConnectionState);
    return connection;
  }

  /** @param {RTCIceConnectionState} ice */
  #follow(ice) {
    const connected = ice === "connected" || ice === "completed";
    if (ice === "failed") {
      this.#drop("UDP did not get through.");
    } else if (connected && this.#state === "opening") {
      this.#dropAfter(OPENING_MS, "The data channel did not open.");
    } else if (ice === "disconnected" && this.#state === "open") {
      this.#state = "interrupted";
      this.#dropAfter(GRACE_MS, "The connection did not come back.");
      this.#listener.onConnection(false);
    } else if (connected && this.#state === "interrupted") {
      this.#state = "open";
      clearTimeout(this.#deadline);
      this.#listener.onConnection(true);
    }
  }

  /**
   * @param {number} ms
   * @param {string} reason
   */
  #dropAfter(ms, reason) {
    clearTimeout(this.#deadline);
    this.#deadline = setTimeout(() => this.#drop(reason), ms);
  }

  /** @param {string} reason */
  #drop(reason) {
    const state = this.#state;
    this.close();
    if (state === "opening") this.#listener.onBlocked(reason);
    else if (state !== "closed") this.#listener.onLost("dropped");
  }

  /** @param {string} data */
  #receive(data) {
    if (this.#state === "closed") return;
    if (data[0] === "+") {
      this.#joined += data.slice(1);
      return;
    }
    const message = parse(data[0] === "=" ? this.#joined + data.slice(1) : data);
    this.#joined = "";
    if (!message) this.#listener.onUnreadable();
    else if (message.type === "session.ack") this.progress.acknowledged = message.seq;
    else this.#listener.onMessage(message);
  }
}
