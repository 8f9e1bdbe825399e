import assert from "node:assert/strict";
import { test } from "node:test";
import { ALL, delta, live } from "./sockets.js";

const EXTENSIONS = { ...ALL, resume: false };
const said = ({ history }) => history.map(({ role, content }) => `${role}: ${content}`);
const transcript = (item_id, text, before) => ({ type: "input.transcript", item_id, text, before });

/** A clause with a second of audio. */
function speak(socket, reply, text) {
  socket.receive(delta("text", { reply, text }));
  socket.receive(delta("audio", { reply, audio: Buffer.alloc(4 * 24_000).toString("base64") }));
}

test("a call starts from a history, speaks first, and gives the history for the next", async (t) => {
  const history = [{ role: "user", content: "I am Ada." }];
  const { client, socket, init, events } = await live(t, EXTENSIONS, { history });
  assert.deepEqual([init.payload.history, init.payload.extensions.transcripts], [history, true]);
  assert.equal(client.respond("Greet her."), true);
  assert.deepEqual(socket.sent, [{ type: "response.create", instructions: "Greet her." }]);
  speak(socket, 1, "Hello, Ada.");
  speak(socket, 1, " Today we");
  socket.receive(delta("listen", { reply: 1, text: "", incomplete: true }));
  assert.deepEqual(events.at(-1), { type: "reply_end", reply: 1, incomplete: true });
  socket.receive(transcript("a", "Two pizzas."));
  socket.receive(transcript("b", "And a lemonade."));
  speak(socket, 2, "Two pizzas and a lemonade.");
  socket.receive({ type: "playback.flush", reply: 2 });
  socket.receive(delta("listen", { reply: 2, text: "" }));
  assert.deepEqual(events.at(-1), { type: "reply_end", reply: 2, incomplete: false });
  socket.receive({ type: "response.truncated", reply: 2, text: "Two pizzas" });
  client.sendText("Make that three.");
  client.close();
  assert.equal(client.respond(), false);
  assert.deepEqual(said(client), [
    "user: I am Ada.",
    "assistant: Hello, Ada. Today we",
    "user: Two pizzas.",
    "user: And a lemonade.",
    "assistant: Two pizzas",
    "user: Make that three.",
  ]);
  assert.equal(history.length, 1);
});

test("a late transcript goes before the reply or the text that followed it", async (t) => {
  const { client, socket } = await live(t, EXTENSIONS, { history: [] });
  socket.receive(delta("text", { reply: 1, text: "Paris." }));
  socket.receive(transcript("a", "The capital?", { response_id: "s-1", reply: 1 }));
  client.sendText("Make that fifteen.");
  socket.receive(transcript("b", "Send fifty.", { text: 1 }));
  assert.deepEqual(said(client), [
    "user: The capital?",
    "assistant: Paris.",
    "user: Send fifty.",
    "user: Make that fifteen.",
  ]);
});

test("a reply goes before a text that crossed it on the way", async (t) => {
  const { client, socket } = await live(t, EXTENSIONS, { history: [] });
  client.sendText("Wait.");
  socket.receive(delta("text", { reply: 1, text: "Hello.", before: { text: 1 } }));
  assert.deepEqual(said(client), ["assistant: Hello.", "user: Wait."]);
});

test("of a reply that is still playing, only the clauses that were played count", async (t) => {
  const { client, socket } = await live(t, EXTENSIONS);
  for (const clause of ["One.", " Two.", " Three."]) speak(socket, 1, clause);
  assert.deepEqual(said(client), ["assistant: One. Two."]);
  socket.receive(delta("listen", { reply: 1, text: "" }));
  const heardAt = (ms) => {
    client.reportPlayed(1, ms);
    return said(client);
  };
  assert.deepEqual([100, 1200, 2900].map(heardAt), [
    [],
    ["assistant: One."],
    ["assistant: One. Two. Three."],
  ]);
});

test("the history stays within the server's limits, and keeps its system messages", async (t) => {
  const { client, socket } = await live(t, EXTENSIONS, { history: [{ role: "system", content: "Rule." }] });
  for (let i = 0; i < 600; i++) client.sendText(`${i}`);
  assert.deepEqual([client.history.length, ...said(client).slice(0, 2)], [512, "system: Rule.", "user: 89"]);
  socket.receive(transcript("a", "x".repeat(2 ** 20 - 8)));
  assert.deepEqual(said(client).slice(0, -1), ["system: Rule.", "user: 599"]);
});

test("a text that the server refuses is counted and not kept", async (t) => {
  const { client, socket } = await live(t, EXTENSIONS, { history: [] });
  client.sendText("x".repeat(4097));
  client.sendText("Second.");
  socket.receive({ ...transcript("a", "First."), before: { text: 2 } });
  assert.deepEqual(said(client), ["user: First.", "user: Second."]);
});

test("a history that would lack the caller's speech is refused", async (t) => {
  const { client } = await live(t, EXTENSIONS);
  client.sendAudio(new Float32Array(640));
  assert.deepEqual(client.history, []);
  client.sendAudio(Float32Array.of(0.5));
  assert.throws(() => client.history, /no transcripts/);
});
