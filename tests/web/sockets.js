import { setImmediate } from "node:timers/promises";
import { RealtimeClient } from "../../web/client/index.js";

export const BASE = "http://127.0.0.1:8000/";
export const ALL = { audio: { input: "pcm16", output: "pcm16" }, playback: true, pause: true, resume: true };

class FakeSocket {
  OPEN = 1;
  readyState = 0;
  bufferedAmount = 0;
  sent = [];

  constructor(url, protocols) {
    Object.assign(this, { url, protocols });
  }

  send(data) {
    if (this.readyState !== 1) throw new Error("The socket is not open.");
    this.sent.push(typeof data === "string" ? JSON.parse(data) : Buffer.from(data).toString("hex"));
    this.bufferedAmount += data.length;
  }

  accept() {
    this.readyState = 1;
    this.onopen();
  }

  receive(message) {
    this.onmessage?.({ data: message instanceof ArrayBuffer ? message : JSON.stringify(message) });
  }

  close() {
    this.readyState = 3;
    this.onclose?.();
  }
}

/** A client on fake sockets and a fake clock, with all of its events. */
export async function connect(t, options = {}, base = BASE) {
  t.mock.timers.reset();
  t.mock.timers.enable({ apis: ["setTimeout", "setInterval", "Date"] });
  const sockets = [];
  const events = [];
  class WebSocket extends FakeSocket {
    constructor(...args) {
      super(...args);
      sockets.push(this);
    }
  }
  const client = new RealtimeClient(base, (event) => events.push(event), { ...options, WebSocket });
  await setImmediate();
  const wait = (ms) => {
    for (let passed = 0; passed < ms; passed += 50) t.mock.timers.tick(50);
  };
  return { client, sockets, socket: sockets[0], events, wait };
}

/** The same once the call is ready, with nothing yet in `events` or `sent`. */
export async function live(t, extensions, options) {
  const call = await connect(t, options);
  call.socket.accept();
  call.socket.receive({ type: "session.queue_done" });
  const ticket = extensions?.resume && { session_id: "s", resume_token: "first", seq: 2 };
  call.socket.receive({ type: "session.created", extensions, ...ticket });
  [call.init] = call.socket.sent.splice(0);
  call.events.length = 0;
  return call;
}

export const delta = (kind, fields) => ({ type: "response.output.delta", kind, ...fields });

export function frame(kind, reply, seq, ...body) {
  return Uint8Array.of(kind, 0, reply & 255, reply >> 8, seq, 0, 0, 0, ...body).buffer;
}

/** Events in brief, such as "text 1 Hello". */
export function brief(events) {
  return events.map(({ type, reply, text, code }) => [type, reply, text, code].filter(Boolean).join(" "));
}
