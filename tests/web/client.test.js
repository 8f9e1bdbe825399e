import assert from "node:assert/strict";
import { test } from "node:test";
import * as library from "../../web/client/index.js";
import { ALL, BASE, brief, connect, delta, frame, live } from "./sockets.js";

const CHUNK = new Float32Array(640);
const STEERED = { ...ALL, resume: false };

test("the public names are those of the manual", () => {
  assert.deepEqual(Object.keys(library), ["INPUT_RATE", "OUTPUT_RATE", "RealtimeClient"]);
  assert.deepEqual(Object.getOwnPropertyNames(library.RealtimeClient.prototype).sort(), [
    ...["close", "configure", "constructor", "history", "interrupt", "pause", "reportPlayed", "respond"],
    ...["sendAudio", "sendImage", "sendText", "sendToolResult", "setCamera", "textsDelivered", "unpause"],
  ]);
});

test("the socket lies beside the page, behind TLS and a path prefix too", async (t) => {
  assert.equal((await connect(t)).socket.url, "ws://127.0.0.1:8000/v1/realtime?mode=audio");
  const { socket } = await connect(
    t,
    { key: "k-1", video: true },
    "https://localhost/voice/index.html?a=1#b",
  );
  assert.equal(socket.url, "wss://localhost/voice/v1/realtime?mode=video");
  assert.deepEqual(socket.protocols, ["map.realtime", "bearer.k-1"]);
  assert.throws(() => new library.RealtimeClient(BASE, () => {}, { key: "a b", WebSocket: Object }), /A key/);
});

test("a key that no subprotocol can hold is exchanged for a token, or refused", async (t) => {
  let [status, body] = [200, { value: "ek_1" }];
  const fetch = t.mock.method(globalThis, "fetch", async () => ({
    ok: status === 200,
    status,
    json: async () => body,
  }));
  assert.deepEqual((await connect(t, { key: "a/b=" })).socket.protocols, ["map.realtime", "bearer.ek_1"]);
  const [url, { method, headers }] = fetch.mock.calls[0].arguments;
  assert.deepEqual(
    [url.href, method, headers.Authorization],
    [`${BASE}v1/realtime/client_secrets`, "POST", "Bearer a/b="],
  );
  [status, body] = [401, { error: { message: "Wrong." } }];
  const { sockets, events } = await connect(t, { key: "a/b=" });
  assert.deepEqual([sockets, events], [[], [{ type: "failure", code: "unauthorized", message: "Wrong." }]]);
  status = 429;
  assert.equal((await connect(t, { key: "a/b=" })).events[0].code, "too_many_wrong_keys");
});

test("init waits for the queue, however long, and audio for the session", async (t) => {
  const options = { prompt: "Be brief.", voice: Float32Array.of(1), settings: { seed: 1 } };
  const { client, socket, events, wait } = await connect(t, options);
  socket.accept();
  socket.receive({ type: "session.queued", position: 2 });
  wait(60_000);
  socket.receive({ type: "session.queue_update", position: 1 });
  assert.deepEqual(socket.sent, []);
  socket.receive({ type: "session.queue_done" });
  client.sendAudio(CHUNK);
  assert.equal(client.sendText("Early"), false);
  const payload = {
    system_prompt: "Be brief.",
    voice: { ref_audio_base64: "AACAPw==" },
    config: { seed: 1 },
    extensions: { ...ALL, audio: { ...ALL.audio, frame_ms: 40 }, transcripts: false },
  };
  assert.deepEqual(socket.sent, [{ type: "session.init", payload }]);
  socket.receive({ type: "session.created", engine: { speech: false } });
  assert.deepEqual(events, [
    { type: "queued", position: 2 },
    { type: "queued", position: 1 },
    { type: "admitted" },
    { type: "ready", engine: { speech: false }, extensions: {}, recording: false, transport: "websocket" },
  ]);
});

test("without extensions, audio is little-endian float32 in base64, both ways", async (t) => {
  const { client, socket, events } = await live(t);
  const audio = Buffer.from("0000803f000000bf", "hex").toString("base64");
  client.sendAudio(Float32Array.of(9, 1, -0.5, 9).subarray(1, 3));
  client.reportPlayed(1, 10);
  client.pause();
  assert.deepEqual(socket.sent, [{ type: "input.append", input: { audio } }]);
  socket.receive(delta("audio", { audio }));
  assert.deepEqual(events, [{ type: "audio", reply: 1, samples: Float32Array.of(1, -0.5) }]);
});

test("where it is granted, media goes in numbered binary frames", async (t) => {
  const { client, socket, events } = await live(t, STEERED);
  client.sendAudio(Float32Array.of(2, -0.5));
  client.sendImage(Uint8Array.of(0xff, 0xd8));
  assert.deepEqual(socket.sent, ["0100000002000000ff7f00c0", "0300000003000000ffd8"]);
  socket.receive(frame(1, 1, 3, 0, 0x40));
  assert.deepEqual(events, [{ type: "audio", reply: 1, samples: Float32Array.of(0.5) }]);
});

test("on a slow line pictures are dropped before sound is", async (t) => {
  const { client, socket } = await live(t);
  client.sendImage(Uint8Array.of(0xff, 0xd8));
  assert.deepEqual(socket.sent, [{ type: "input.append", input: { video_frames: ["/9g="] } }]);
  socket.bufferedAmount = 50_000;
  client.sendImage(Uint8Array.of(0xff, 0xd8));
  client.sendAudio(CHUNK);
  assert.deepEqual(Object.keys(socket.sent[1].input), ["audio"]);
});

test("a reply ends once, listening alone ends none, and unnumbered replies are counted", async (t) => {
  const { events, socket } = await live(t);
  for (const text of [undefined, "Hello", "", undefined, undefined, "Again"]) {
    socket.receive(delta(text === undefined ? "listen" : "text", { text }));
  }
  assert.deepEqual(brief(events), ["text 1 Hello", "reply_end 1", "text 2 Again"]);
});

test("a flush comes once, and the reply's late sound and words are dropped", async (t) => {
  const { events, socket } = await live(t, STEERED);
  for (const message of [
    frame(1, 1, 3, 0, 1),
    { type: "playback.duck", reply: 1 },
    { type: "playback.flush", reply: 1 },
    frame(1, 1, 4, 0, 1),
    delta("text", { reply: 1, text: "Late" }),
    { type: "playback.flush", reply: 1 },
    { type: "response.truncated", reply: 1, text: "Heard" },
    delta("listen", { reply: 1, text: "" }),
    frame(1, 2, 5, 0, 1),
  ]) {
    socket.receive(message);
  }
  assert.deepEqual(brief(events), [
    "audio 1",
    "duck 1",
    "flush 1",
    "truncated 1 Heard",
    "reply_end 1",
    "audio 2",
  ]);
});

test("an interruption flushes at once and tells the server what was played", async (t) => {
  const { client, events, socket } = await live(t, STEERED);
  client.interrupt();
  socket.receive(frame(1, 1, 3, 0, 1));
  client.reportPlayed(1, 120.4);
  client.interrupt();
  client.interrupt();
  assert.deepEqual(brief(events), ["audio 1", "flush 1"]);
  assert.deepEqual(socket.sent, [
    { type: "playback.ack", reply: 1, played_ms: 120 },
    { type: "response.cancel", reply: 1, played_ms: 120 },
  ]);
});

test("a server without the playback extension is made to listen instead", async (t) => {
  const { client, socket } = await live(t);
  socket.receive(delta("text", { text: "Hello" }));
  client.interrupt();
  assert.deepEqual(socket.sent, [{ type: "input.append", input: { force_listen: true } }]);
});

test("reply numbers keep rising where the wire's wrap", async (t) => {
  const { client, events, socket } = await live(t, STEERED);
  for (const reply of [30_000, 60_000, 65_535]) socket.receive(frame(1, reply, 0, 0, 1));
  socket.receive({ type: "playback.flush", reply: 65_535 });
  socket.receive(frame(1, 0, 0, 0, 1));
  assert.equal(brief(events).at(-1), "audio 65536");
  client.reportPlayed(65_536, 5);
  assert.equal(socket.sent[0].reply, 0);
});

test("warnings, unknown events and unreadable ones leave the call running", async (t) => {
  const { socket, events } = await live(t);
  socket.receive({ type: "session.warning", code: "bad_audio", message: "Dropped." });
  socket.receive({ type: "something.new" });
  socket.onmessage({ data: "{" });
  for (const bad of [
    null,
    new ArrayBuffer(2),
    frame(1, 1, 1, 0),
    frame(9, 1, 1),
    delta("audio", { audio: "AAA=" }),
  ]) {
    socket.receive(bad);
  }
  socket.receive(delta("text", { text: "Still here" }));
  assert.deepEqual(brief(events), [
    "warning bad_audio",
    ...Array(6).fill("warning bad_event"),
    "text 1 Still here",
  ]);
});

test("a call fails once, with its first cause", async (t) => {
  const { socket, events } = await connect(t);
  socket.accept();
  socket.receive({ type: "error", error: { code: "queue_full", message: "No room.", retry_after_s: 7 } });
  socket.receive({ type: "session.closed", reason: "backend_error" });
  assert.deepEqual(events, [{ type: "failure", code: "queue_full", message: "No room.", retry_after_s: 7 }]);
  assert.equal(socket.readyState, 3);
});

test("a refused, an unanswered, a dropped and a closed call are told apart", async (t) => {
  for (const [open, end, code] of [
    [connect, ({ socket }) => socket.close(), "unreachable"],
    [connect, ({ wait }) => wait(11_000), "unreachable"],
    [live, ({ socket }) => socket.close(), "dropped"],
    [live, ({ socket }) => socket.receive({ type: "session.closed", reason: "timeout" }), "timeout"],
  ]) {
    const call = await open(t);
    end(call);
    assert.deepEqual(brief(call.events), [`failure ${code}`]);
  }
});

test("closing says goodbye, and no event follows", async (t) => {
  const { client, socket, events } = await live(t);
  client.close();
  client.close();
  socket.receive(delta("text", { text: "Late" }));
  assert.deepEqual(socket.sent, [{ type: "session.close", reason: "user_stop" }]);
  assert.equal(socket.readyState, 3);
  assert.deepEqual(events, []);
});

test("a stalled socket's backlog is bounded, with one warning, and sending resumes", async (t) => {
  const { client, socket, events } = await live(t);
  for (let i = 0; i < 250; i++) client.sendAudio(CHUNK);
  assert.ok(socket.bufferedAmount < 270_000);
  assert.deepEqual(brief(events), ["warning slow_connection"]);
  socket.bufferedAmount = 0;
  client.sendAudio(CHUNK);
  assert.ok(socket.bufferedAmount > 0);
});

test("a socket that stays stalled counts as dropped", async (t) => {
  const { client, events } = await live(t);
  for (let i = 0; i < 500; i++) client.sendAudio(CHUNK);
  assert.equal(brief(events).at(-1), "failure dropped");
});

test("a lead is asked for only as an option, and has the jitter of earlier units added", async (t) => {
  const { socket, events } = await connect(t, { lead: true });
  socket.accept();
  socket.receive({ type: "session.queue_done" });
  assert.equal(socket.sent[0].payload.extensions.lead, true);
  socket.receive({ type: "session.created", extensions: { lead: true } });
  t.mock.method(performance, "now", () => 0);
  for (const [unit, transitS] of [0, 0.125, 0, 0.5, 4, undefined].entries()) {
    const sent = transitS === undefined ? {} : { server_send_ts: 1000 - transitS };
    socket.receive({ type: "response.output.delta", kind: "listen", chunk_index: unit, ...sent });
  }
  socket.receive({ type: "playback.lead", reply: 1, lead_ms: 30, server_send_ts: 1000 });
  socket.receive({ type: "playback.lead", reply: 2, lead_ms: 40 });
  assert.deepEqual(events.slice(-2), [
    { type: "lead", reply: 1, ms: 155 },
    { type: "lead", reply: 2, ms: 40 },
  ]);
});
