// Runs before the page's own scripts, and records what it asks of the microphone and gives to the loudspeaker.

const RECORDER = `registerProcessor("tap", class extends AudioWorkletProcessor {
  process([[samples]]) {
    if (samples) this.port.postMessage(samples);
    return true;
  }
});`;

const tap = { microphones: [], contexts: [], blocks: [], audibleSeconds: 0, silentSeconds: 0, peak: 0 };
globalThis.tap = tap;

if (navigator.mediaDevices) {
  const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  navigator.mediaDevices.getUserMedia = async (constraints) => {
    const stream = tap.scripted && constraints.audio ? scriptedMicrophone() : await getUserMedia(constraints);
    tap.microphones.push(...stream.getTracks());
    await tap.permission;
    return stream;
  };
}

/** A microphone that is silent until `tap.say` is given a sound file in base64. */
function scriptedMicrophone() {
  const context = tap.contexts.at(-1); // a second clock would slip against this one on a busy machine
  const microphone = context.createMediaStreamDestination();
  tap.say = async (file) => {
    const bytes = Uint8Array.from(atob(file), (character) => character.charCodeAt(0));
    const source = new AudioBufferSourceNode(context, {
      buffer: await context.decodeAudioData(bytes.buffer),
    });
    source.connect(microphone);
    source.start();
  };
  return microphone.stream;
}

const connect = AudioNode.prototype.connect;
AudioNode.prototype.connect = function (target, ...rest) {
  if (target instanceof AudioDestinationNode) {
    this.context.recorder.then((recorder) => recorder && connect.call(this, recorder));
  }
  return connect.call(this, target, ...rest);
};

globalThis.AudioWorkletNode &&= class extends AudioWorkletNode {
  constructor(context, name, options) {
    super(context, name, options);
    if (name === "capture") tap.capture = this;
  }
};

globalThis.AudioContext = class extends AudioContext {
  constructor(options) {
    // Stands in for a sound card of another rate.
    super({ sampleRate: tap.deviceRate, ...options });
    tap.contexts.push(this);
    const source = URL.createObjectURL(new Blob([RECORDER], { type: "text/javascript" }));
    this.recorder = this.audioWorklet.addModule(source).then(
      () => this.#record(),
      () => null, // the call ended first
    );
  }

  #record() {
    if (this.state === "closed") return null;
    const recorder = new AudioWorkletNode(this, "tap", { numberOfOutputs: 0 });
    recorder.port.onmessage = ({ data }) => {
      const seconds = data.length / this.sampleRate;
      const audible = data.some((sample) => sample !== 0);
      tap.peak = Math.max(...data.map(Math.abs));
      tap.audibleSeconds += audible ? seconds : 0;
      tap.silentSeconds = audible ? 0 : tap.silentSeconds + seconds;
      if (tap.audibleSeconds > 0) tap.blocks.push(data);
    };
    return recorder;
  }
};
