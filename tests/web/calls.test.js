import assert from "node:assert/strict";
import { test } from "node:test";
import { group, overLimits } from "../../web/calls/recent.js";
import { Recorder } from "../../web/calls/recorder.js";
import { Transcript, toHistory, toText } from "../../web/calls/transcript.js";

function random(seed) {
  let state = seed;
  return (below) => {
    state = (state * 48_271) % 2_147_483_647;
    return state % below;
  };
}

function recorderOn(write) {
  const problems = [];
  const owner = { store: { write }, keeping: true, onProblem: (problem) => problems.push(problem) };
  return { recorder: new Recorder(owner, { transcribed: true }, () => []), problems };
}

test("a call keeps its first hour of audio, and says so before that is over", async () => {
  let bytes = 0;
  const { recorder, problems } = recorderOn(async (_, pieces) => {
    for (const { pcm16 } of pieces) bytes += pcm16.size;
    return true;
  });
  const minute = new Float32Array(60 * 16_000);
  for (let minutes = 1; minutes <= 61; minutes++) {
    recorder.addSound(minute, minute);
    await recorder.flush();
    assert.deepEqual(problems, minutes < 59 ? [] : ["audio_limit"]);
  }
  assert.deepEqual([bytes, recorder.call.audioSeconds, recorder.call.seconds], [3600 * 64_000, 3600, 3660]);
});

test("however writes fail, each piece of audio is in the store or in memory, once", async () => {
  for (let seed = 1; seed <= 30; seed++) {
    const next = random(seed);
    const stored = [];
    const { recorder } = recorderOn(async (call, pieces) => {
      await null;
      if (next(12) === 0) throw new DOMException("", "QuotaExceededError");
      stored.push(...pieces);
      assert.equal(call.audioSeconds * 64_000, new Blob(stored.map(({ pcm16 }) => pcm16)).size);
      return true;
    });
    const second = new Float32Array(16_000);
    for (let i = 0; i < 20; i++) {
      recorder.addSound(second, second);
      if (next(3) === 0) await recorder.save();
    }
    await recorder.flush();
    const starts = [...stored, ...recorder.pending].map(({ start }) => start / 32_000);
    assert.deepEqual(starts, [...Array(10).keys()]);
    if (recorder.stored) assert.equal(stored.length, 10);
  }
});

test("what the limits leave is within them, and is the newest", () => {
  for (let seed = 1; seed <= 50; seed++) {
    const next = random(seed);
    const calls = Array.from({ length: next(60) }, (_, i) => {
      return {
        id: `${i}`,
        conversation: `${next(40)}`,
        began: i,
        updated: i,
        audioSeconds: next(3601),
        turns: [],
      };
    });
    const over = overLimits(group(calls));
    const left = calls.filter(({ conversation }) => !over.conversations.includes(conversation));
    const audible = left.filter(({ id }) => !over.audio.includes(id));
    assert.equal(group(left).length, Math.min(20, group(calls).length));
    assert.ok(audible.reduce((sum, { audioSeconds }) => sum + audioSeconds, 0) <= 7200);
    assert.deepEqual(audible.slice(-2), calls.slice(-2));
  }
});

test("a reply is heard as far as it was played, wherever the call ends", () => {
  for (const [playedMs, text] of [
    [0, ""],
    [1, "One,"],
    [1000, "One,"],
    [1500, "One, two,"],
    [2999, "One, two, three."],
  ]) {
    const transcript = new Transcript(() => {});
    for (const piece of [" One,", " two,", " three."]) {
      transcript.follow({ type: "text", reply: 1, text: piece });
      transcript.follow({ type: "audio", reply: 1, samples: new Float32Array(24_000) });
    }
    transcript.follow({ type: "reply_end", reply: 1 });
    transcript.notePlayed({ playing: true, reply: 1, playedMs });
    const [turn] = transcript.turns;
    assert.deepEqual(
      [turn.text, turn.text + (turn.unheard ?? ""), turn.mark],
      [text, "One, two, three.", "cut"],
    );
    transcript.notePlayed({ playing: false, reply: 1, playedMs: 3000 });
    assert.deepEqual(transcript.turns, [{ side: "assistant", text: "One, two, three." }]);
  }
});

test("a history keeps the latest turns within the server's limits, and says when that is not all", () => {
  const turns = (count, length) =>
    Array.from({ length: count }, (_, i) => ({ side: "caller", text: `${i}`.padEnd(length, "x") }));
  for (const [count, length, kept] of [
    [512, 1, 512],
    [513, 1, 512],
    [300, 4096, 256],
  ]) {
    const { history, whole } = toHistory(turns(count, length));
    assert.deepEqual(
      [history.length, whole, parseInt(history.at(-1).content, 10)],
      [kept, kept === count, count - 1],
    );
  }
});

test("a line within a saved turn does not pass for another turn", () => {
  assert.equal(toText([{ side: "assistant", text: "Hi.\nYou: Yes." }]), "Assistant: Hi.\n  You: Yes.\n");
});
