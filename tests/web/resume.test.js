import assert from "node:assert/strict";
import { test } from "node:test";
import { ALL, brief, connect, delta, frame, live } from "./sockets.js";

const CHUNK = new Float32Array(2);

/** Accepts the newest socket as the server would, and returns it. */
function resume({ sockets, wait }, lastSeq, token = "second") {
  wait(50);
  const socket = sockets.at(-1);
  socket.accept();
  socket.receive({ type: "session.resumed", last_seq: lastSeq, resume_token: token });
  return socket;
}

const seqOf = (message) => message.seq ?? Buffer.from(message, "hex").readUInt32LE(4);

test("the last number that came is acknowledged each second", async (t) => {
  const { socket, wait } = await live(t, ALL);
  wait(1000);
  socket.receive(frame(1, 1, 7, 0, 1));
  wait(1000);
  assert.deepEqual(socket.sent, [
    { type: "session.ack", seq: 2 },
    { type: "session.ack", seq: 7 },
  ]);
});

test("a dropped call is taken up, each time with the newest token, and nothing is heard twice", async (t) => {
  const call = await live(t, ALL);
  call.socket.receive(frame(1, 1, 3, 0, 1));
  call.socket.close();
  const second = resume(call, 1);
  assert.match(second.url, /\?mode=audio&resume=1$/);
  assert.deepEqual(second.sent, [
    { type: "session.resume", session_id: "s", resume_token: "first", last_seq: 3 },
    { type: "session.ack", seq: 3 },
  ]);
  second.receive(frame(1, 1, 3, 0, 1));
  second.receive(delta("text", { reply: 1, text: "Hello", seq: 5 }));
  second.receive(delta("text", { reply: 1, text: "Hello", seq: 5 }));
  assert.deepEqual(brief(call.events), ["audio 1", "reconnecting", "resumed", "text 1 Hello"]);
  second.close();
  assert.equal(resume(call, 1).sent[0].resume_token, "second");
});

test("what the server missed is repeated in order, but not an old position of the player", async (t) => {
  const call = await live(t, ALL);
  const { client, socket, wait } = call;
  client.sendText("Arrived");
  client.sendText("Lost");
  client.sendAudio(CHUNK);
  client.reportPlayed(1, 10);
  socket.close();
  wait(2500);
  client.sendAudio(CHUNK);
  client.pause();
  const [, , ...repeated] = resume(call, 2).sent;
  assert.deepEqual(repeated.map(seqOf), [3, 4, 6, 7]);
  assert.equal(repeated[0].contents[0].text, "Lost");
});

test("a line that falls silent is left for another, and one with acknowledgements alone is not", async (t) => {
  const { socket, sockets, events, wait } = await live(t, ALL);
  for (let second = 0; second < 10; second++) {
    wait(1000);
    socket.receive({ type: "session.ack", seq: 1 });
  }
  wait(3000);
  assert.deepEqual(events, []);
  wait(1050);
  assert.deepEqual([brief(events), sockets.length, socket.readyState], [["reconnecting"], 2, 3]);
});

test("attempts back off, and stop once the server can no longer have the call", async (t) => {
  const { sockets, events, wait } = await live(t, ALL);
  const attemptsMs = [];
  for (let ms = 0; ms < 40_000; ms += 50) {
    if (sockets.at(-1).readyState !== 3) {
      sockets.at(-1).close();
      attemptsMs.push(ms);
    }
    wait(50);
  }
  const pausesMs = attemptsMs.slice(1).map((ms, i) => ms - attemptsMs[i]);
  assert.deepEqual(pausesMs.slice(0, 6), [50, 250, 500, 1000, 2000, 2000]);
  assert.ok(attemptsMs.at(-1) >= 30_000 && attemptsMs.at(-1) <= 32_000);
  assert.deepEqual(brief(events), ["reconnecting", "failure dropped"]);
});

test("an attempt that hangs is replaced", async (t) => {
  const call = await live(t, ALL);
  call.socket.close();
  call.wait(5000);
  assert.equal(call.sockets.length, 3);
  resume(call, 1);
  assert.deepEqual(brief(call.events), ["reconnecting", "resumed"]);
});

for (const kind of ["closes", "falls silent"]) {
  test(`if a line ${kind} before the answer, the token is offered again and was not acknowledged`, async (t) => {
    const call = await live(t, ALL);
    call.socket.close();
    call.wait(50);
    const unanswered = call.sockets[1];
    unanswered.accept();
    call.client.sendText("Kept");
    if (kind === "closes") unanswered.close();
    call.wait(kind === "closes" ? 250 : 4000);
    const request = { type: "session.resume", session_id: "s", resume_token: "first", last_seq: 2 };
    const [again, acknowledgement, text] = resume(call, 1).sent;
    assert.deepEqual([unanswered.sent, again], [[request], request]);
    assert.deepEqual([acknowledgement.type, text.contents[0].text], ["session.ack", "Kept"]);
    assert.deepEqual(brief(call.events), ["reconnecting", "resumed"]);
  });
}

test("a refusal means that the call is gone", async (t) => {
  const { socket, sockets, events, wait } = await live(t, ALL);
  socket.close();
  wait(50);
  sockets[1].accept();
  sockets[1].receive({ type: "error", error: { code: "not_ready" }, seq: 1 });
  wait(10_000);
  assert.deepEqual([brief(events), sockets.length], [["reconnecting", "failure resume_failed"], 2]);
});

test("closing stops the attempts", async (t) => {
  const { client, socket, sockets, wait } = await live(t, ALL);
  socket.close();
  client.close();
  wait(10_000);
  assert.equal(sockets.length, 1);
});

test("the first acknowledgement goes at once, so that the server notices an early cut", async (t) => {
  const { socket } = await connect(t);
  socket.accept();
  socket.receive({ type: "session.created", session_id: "s", resume_token: "first", seq: 2 });
  assert.deepEqual(socket.sent, [{ type: "session.ack", seq: 0 }]);
});

for (const kind of ["closed", "silent"]) {
  test(`all the speech of a ${kind} line that is back after 29 s is sent, in time`, async (t) => {
    const call = await live(t, ALL);
    const speak = (ms) => {
      call.client.sendAudio(new Float32Array(16 * ms));
      call.wait(ms);
    };
    let pieces = 0;
    for (; pieces < 29 * 20; pieces++) {
      if (kind === "closed") call.sockets.at(-1).close();
      speak(50);
    }
    const failed = call.sockets.length;
    for (; call.sockets.length === failed; pieces++) speak(50);
    assert.ok(pieces <= 30 * 20 && failed <= 17);
    const socket = resume(call, 1);
    speak(50); // while all of that is still in the socket's buffer
    assert.deepEqual(
      socket.sent.filter((message) => typeof message === "string").map(seqOf),
      Array.from({ length: pieces + 1 }, (_, i) => i + 2),
    );
    assert.deepEqual(brief(call.events), ["reconnecting", "resumed"]);
  });
}

test("speech that has no room is dropped with one warning, and the server is told where", async (t) => {
  const { client, socket, events } = await live(t, ALL);
  const second = () => client.sendAudio(new Float32Array(16_000));
  for (let i = 0; i < 40; i++) second();
  assert.deepEqual(brief(events), ["warning slow_connection"]);
  assert.deepEqual(socket.sent.splice(0).slice(35), [{ type: "input.lost", seq: 37 }]);
  socket.receive({ type: "session.ack", seq: 5 });
  second();
  assert.equal(socket.sent.length, 0);
  socket.receive({ type: "session.ack", seq: 30 });
  second();
  assert.deepEqual([socket.sent.length, events.length], [1, 1]);
});

test("what is kept is bounded: pictures give way to text, and then text is refused", async (t) => {
  const call = await live(t, ALL);
  call.socket.close();
  for (let i = 0; i < 100; i++) call.client.sendImage(new Uint8Array(32_000));
  const taken = Array.from({ length: 600 }, () => call.client.sendText("Hello"));
  assert.deepEqual([taken.indexOf(false), taken.lastIndexOf(true)], [500, 499]);
  const [, , ...repeated] = resume(call, 1).sent;
  assert.deepEqual(
    repeated.map(({ type }) => type),
    Array(500).fill("input.standalone"),
  );
});

test("a call names its voice and tools, and a tool's result is repeated however old it is", async (t) => {
  const tools = [{ name: "clock", description: "The time.", parameters: { type: "object" } }];
  const call = await live(t, ALL, { voice: "ada", tools });
  assert.deepEqual([call.init.payload.voice, call.init.payload.tools], ["ada", tools]);
  call.socket.receive({
    type: "response.tool_call",
    tool_call_id: "c1",
    name: "clock",
    arguments: "{}",
    seq: 3,
  });
  assert.deepEqual(call.events, [{ type: "tool_call", id: "c1", name: "clock", arguments: "{}" }]);
  call.socket.close();
  assert.equal(call.client.sendToolResult("c1", "12:00"), true);
  call.wait(2500);
  assert.deepEqual(resume(call, 1).sent.slice(2), [
    { type: "input.tool_result", tool_call_id: "c1", contents: [{ kind: "text", text: "12:00" }], seq: 2 },
  ]);
  call.client.close();
  assert.equal(call.client.sendToolResult("c1", "Late"), false);
});
