// Takes the same arguments as the Python programs, which caller.py describes.
import { appendFileSync, readFileSync } from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";
import { RealtimeAgent, RealtimeSession } from "@openai/agents-realtime";

const [address, questionFile, answerFile] = process.argv.slice(2);
const agent = new RealtimeAgent({ name: "Assistant", instructions: "Answer in one short sentence." });
const session = new RealtimeSession(agent, { transport: "websocket", tracingDisabled: true });
let answered = false;

session.on("error", (error) => {
  console.error(error);
  process.exit(1);
});
session.on("audio", ({ data }) => appendFileSync(answerFile, Buffer.from(data)));
session.on("agent_end", () => {
  answered = true;
});
await session.connect({ apiKey: "unused", url: `${address.replace("http", "ws")}/v1/realtime` });

const question = readFileSync(questionFile);
for (let at = 0; !answered; at += 960) {
  const frame = new Uint8Array(960);
  frame.set(question.subarray(at, at + 960));
  session.sendAudio(frame.buffer);
  await sleep(20);
}
console.log(session.history.flatMap((item) => item.content.map((part) => part.transcript)).join(" "));
session.close();
