// WebCodecs is faked here, to control when it answers. The browser's tests use the real one.

import assert from "node:assert/strict";
import { test } from "node:test";
import { ALL, brief, delta, frame, live } from "./sockets.js";

const OPUS = { ...ALL, resume: false, audio: { input: "opus", output: "opus" } };
const coders = {};

class Coder {
  static isConfigSupported = async () => ({ supported: true });
  state = "configured";
  inputs = 0;

  constructor(callbacks) {
    Object.assign(this, callbacks);
    coders[this.constructor.name] = this;
  }
  configure(config) {
    this.config = config;
  }
  close() {
    this.state = "closed";
  }
}

Object.assign(globalThis, {
  EncodedAudioChunk: class {},
  AudioData: class {
    close() {}
  },
  AudioEncoder: class AudioEncoder extends Coder {
    encode() {
      this.output({ byteLength: 1, copyTo: (packet) => packet.fill(0xab) });
    }
  },
  AudioDecoder: class AudioDecoder extends Coder {
    decode() {
      this.inputs++;
    }
    finishPacket(sampleRate = 24_000) {
      this.output({ sampleRate, numberOfFrames: sampleRate / 25, copyTo: (to) => to.fill(0.5), close() {} });
    }
  },
});

test("Opus is asked for and sent, and PCM16 takes over from a broken encoder", async (t) => {
  const { client, socket, init } = await live(t, OPUS);
  assert.deepEqual(init.payload.extensions.audio, { input: "opus", output: "opus", frame_ms: 40 });
  const { bitrate, opus } = coders.AudioEncoder.config;
  assert.deepEqual([bitrate, opus.frameDuration], [24_000, 40_000]);
  client.sendAudio(Float32Array.of(0.5));
  coders.AudioEncoder.close();
  client.sendAudio(Float32Array.of(0.5));
  assert.deepEqual(socket.sent, ["0200000002000000ab", "01000000030000000040"]);
});

test("a reply's end waits for its last sound", async (t) => {
  const { socket, events } = await live(t, OPUS);
  for (const message of [frame(2, 1, 3, 1), frame(2, 1, 4, 1), delta("listen"), frame(2, 2, 6, 1)]) {
    socket.receive(message);
  }
  coders.AudioDecoder.finishPacket();
  assert.deepEqual(brief(events), ["audio 1"]);
  coders.AudioDecoder.finishPacket();
  coders.AudioDecoder.finishPacket();
  assert.deepEqual(brief(events), ["audio 1", "audio 1", "reply_end 1", "audio 2"]);
});

test("a flush does not wait for the decoder, which still gets every packet", async (t) => {
  const { socket, events } = await live(t, OPUS);
  for (const message of [frame(2, 1, 3, 1), { type: "playback.flush", reply: 1 }, frame(2, 1, 5, 1)]) {
    socket.receive(message);
  }
  assert.deepEqual(brief(events), ["flush 1"]);
  socket.receive(frame(2, 2, 6, 1));
  for (let i = 0; i < coders.AudioDecoder.inputs; i++) coders.AudioDecoder.finishPacket();
  assert.deepEqual(brief(events), ["flush 1", "reply_end 1", "audio 2"]);
});

test("sound that a browser decodes at 48 kHz comes at 24", async (t) => {
  const { socket, events } = await live(t, OPUS);
  for (const seq of [3, 4]) {
    socket.receive(frame(2, 1, seq, 1));
    coders.AudioDecoder.finishPacket(48_000);
  }
  assert.equal(events[1].samples.length, 960);
  assert.ok(events[1].samples.every((sample) => Math.abs(sample - 0.5) < 1e-3));
});

test("a decoder that fails or hangs is replaced, and holds nothing back", async (t) => {
  for (const spoil of [() => coders.AudioDecoder.error(), (wait) => wait(3000)]) {
    const { socket, events, wait } = await live(t, OPUS);
    socket.receive(frame(2, 1, 3, 1));
    socket.receive(delta("listen"));
    spoil(wait);
    socket.receive(frame(2, 2, 5, 1));
    assert.equal(coders.AudioDecoder.inputs, 1);
    coders.AudioDecoder.finishPacket();
    assert.deepEqual(brief(events), ["reply_end 1", "warning bad_speech", "audio 2"]);
  }
});
