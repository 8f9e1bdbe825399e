import assert from "node:assert/strict";
import test from "node:test";
import { setImmediate } from "node:timers/promises";
import { brief, connect, delta } from "./sockets.js";

const MICROPHONE = { kind: "audio" };

/** A client on a fake peer connection, once its offer has had this answer. */
async function offered(t, options = {}, answer = () => new Response("answer", { status: 201 })) {
  const peer = { sent: [], senders: {}, requests: [] };
  peer.channel = { readyState: "connecting", send: (text) => peer.sent.push(text), close() {} };
  peer.receive = (event) => peer.channel.onmessage({ data: JSON.stringify(event) });
  peer.ice = (state) => {
    peer.connection.iceConnectionState = state;
    peer.connection.oniceconnectionstatechange();
  };
  globalThis.RTCPeerConnection = class {
    constructor(configuration) {
      Object.assign(peer, { connection: this, configuration });
    }
    addTransceiver(kind) {
      const sender = { replaceTrack: async (track) => Object.assign(sender, { track }) };
      peer.senders[kind] = sender;
      return { sender, receiver: {} };
    }
    createDataChannel = () => peer.channel;
    async setLocalDescription() {}
    async setRemoteDescription() {}
    close() {
      peer.closed = true;
    }
  };
  t.mock.method(globalThis, "fetch", async (url, { method, headers }) => {
    peer.requests.push([String(url), headers.Authorization]);
    return method === "POST" ? answer() : Response.json({ ice_servers: [] });
  });
  const call = await connect(t, { transport: "webrtc", microphone: MICROPHONE, ...options });
  for (let turns = 0; turns < 20; turns++) await setImmediate();
  return { ...call, peer };
}

function admit(peer) {
  peer.ice("connected");
  peer.channel.readyState = "open";
  peer.channel.onopen();
  peer.receive({ type: "session.queue_done" });
}

async function live(t) {
  const call = await offered(t, { history: [] });
  admit(call.peer);
  call.peer.receive({ type: "session.created", extensions: { playback: true } });
  call.events.length = 0;
  return call;
}

test("a large init goes in pieces that part no character, and the microphone only once it is ready", async (t) => {
  const prompt = "😀".repeat(40_000);
  const { peer, sockets } = await offered(t, { prompt, key: "a+b", agent: "guide" });
  assert.deepEqual(peer.configuration.iceServers, []);
  const url = "http://127.0.0.1:8000/v1/realtime/calls?mode=audio&agent=guide";
  assert.deepEqual(peer.requests.at(-1), [url, "Bearer a+b"]);
  admit(peer);
  const [join, ...pieces] = peer.sent;
  assert.equal(JSON.parse(join).type, "session.join");
  assert.equal(pieces.map((piece) => piece[0]).join(""), "++=");
  assert.ok(pieces.every((piece) => piece.isWellFormed() && Buffer.byteLength(piece) <= 2 ** 16));
  assert.equal(JSON.parse(pieces.map((piece) => piece.slice(1)).join("")).payload.system_prompt, prompt);
  assert.equal(peer.senders.audio.track, undefined);
  peer.channel.onmessage({ data: '+{"type": "session' });
  peer.channel.onmessage({ data: '=.created"}' });
  assert.deepEqual([peer.senders.audio.track, sockets.length], [MICROPHONE, 0]);
});

test("a refused offer falls back at once, with the settings as they are now and the reason", async (t) => {
  const refusal = () => Response.json({ error: { message: "No port." } }, { status: 429 });
  const { client, peer, sockets, events } = await offered(t, {}, refusal);
  assert.ok(peer.closed && client.configure({ prompt: "New." }));
  sockets[0].accept();
  sockets[0].receive({ type: "session.queue_done" });
  sockets[0].receive({ type: "session.created" });
  assert.equal(sockets[0].sent[0].payload.system_prompt, "New.");
  assert.deepEqual([events[0].transport, events[0].fallback], ["websocket", "No port."]);
});

test("a call that is closed while it connects does not fall back", async (t) => {
  const { client, peer, sockets, events, wait } = await offered(t);
  client.close();
  wait(20_000);
  await setImmediate();
  assert.deepEqual([peer.closed, sockets, events], [true, [], []]);
});

test("a short loss is survived with a warning, and a long one ends the call with what was heard", async (t) => {
  const { client, peer, events, wait } = await live(t);
  peer.ice("disconnected");
  wait(9000);
  peer.ice("connected");
  wait(20_000);
  assert.deepEqual(brief(events.splice(0)), ["reconnecting", "resumed", "warning audio_lost"]);

  peer.receive({ type: "playback.buffered", reply: 1, audio_ms: 100 });
  peer.receive(delta("text", { reply: 1, text: "Heard." }));
  peer.receive({ type: "playback.buffered", reply: 1, audio_ms: 2000 });
  peer.receive(delta("text", { reply: 1, text: " Not heard." }));
  peer.receive({ type: "playback.progress", reply: 1, played_ms: 2000, playing: true });
  client.sendText("Lost?");
  peer.ice("disconnected");
  wait(10_000);
  assert.deepEqual(brief(events).slice(-2), ["reconnecting", "failure dropped"]);
  assert.deepEqual([client.history[0].content, client.textsDelivered], ["Heard.", 0]);
});
