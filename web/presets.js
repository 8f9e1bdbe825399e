/**
 * @typedef {object} Preset
 * @property {string} id
 * @property {string} name
 * @property {string} prompt empty for the engine's own
 * @property {string} [language]
 */

/** @type {Preset[]} */
const PRESETS = [
  { id: "default", name: "The server's own", prompt: "" },
  { id: "en-assistant", name: "English assistant", language: "en", prompt: "You are a helpful assistant." },
  {
    id: "en-practice",
    name: "English practice",
    language: "en",
    prompt:
      "You help the caller practise English. Use short, simple sentences, correct mistakes kindly, " +
      "and end each answer with a question.",
  },
  {
    id: "zh-assistant",
    name: "中文助手",
    language: "zh",
    prompt: "你是一个乐于助人的助手。请用中文简洁地回答。",
  },
  {
    id: "zh-practice",
    name: "中文口语练习",
    language: "zh",
    prompt: "你陪对方练习中文口语。请用简短易懂的句子，温和地纠正错误，并在每次回答后提一个问题。",
  },
];

/** @param {import("./client/index.js").Engine} engine */
export function presetsFor({ languages = [] }) {
  return PRESETS.filter(({ language }) => !language || languages.includes(language));
}
