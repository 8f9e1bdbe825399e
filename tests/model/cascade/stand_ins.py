"""Stand-ins for the CPU engine's models.

In the stand-in language a word is a constant level, so the "recogniser" can read any stretch of audio exactly.
"""

import asyncio
from itertools import groupby

import numpy as np

from duplex_model.cascade.engine import CascadeEngine
from duplex_model.cascade.llm import ChatError
from duplex_model.cascade.models import Parts
from duplex_model.cascade.tts.synthesis import SpokenPiece
from duplex_model.engine import Recognised, ToolCall

WORDS = ["", "one", "two", "three", "stop", "fail", "crash"]  # the first is a noise that passes for speech
SPOKEN_WORD_S = 0.3


def say(word, seconds):
    return np.full(round(16000 * seconds), (WORDS.index(word) + 1) / 10, np.float32)


def silence(seconds):
    return np.zeros(round(16000 * seconds), np.float32)


class StandInChat:
    """Given tools, it calls the first for the word "two", after saying `preamble`."""

    name, window_tokens, takes_tools, preamble = "stand-in", 1000, True, ""

    def __init__(self, answer, word_s):
        self.answer, self.word_s = answer, word_s
        self.requests, self.running, self.open_chats = [], 0, 0

    def count_tokens(self, message):
        return len(message.text.split()) + 2

    def open(self):
        self.open_chats += 1
        return _Chat(self)

    async def close(self):
        pass


class _Chat:
    hit_limit = False

    def __init__(self, model):
        self._model, self.count_tokens = model, model.count_tokens

    async def prepare(self, messages, tools=()):
        await asyncio.sleep(0.1)

    async def reply(self, messages, options):
        max_tokens, _, _, tools, must_call = options
        model, said = self._model, messages[-1].text
        model.requests.append(list(messages))
        model.running += 1
        try:
            if said in ("fail", "crash"):
                raise {"fail": ChatError, "crash": ZeroDivisionError}[said]("The chat server is down.")
            calls = bool(tools) and (must_call or said == "two")
            words = (model.preamble if calls else model.answer.format(said)).split()
            for index, word in enumerate(words[:max_tokens]):
                await asyncio.sleep(model.word_s)
                yield " " * bool(index) + word
            self.hit_limit = len(words) > max_tokens
            if calls:
                yield ToolCall(f"call_{len(model.requests)}", tools[0].name, '{"n": 2}')
        finally:
            model.running -= 1

    def close(self):
        self._model.open_chats -= 1


def as_recognised(words):
    """So that a stand-in recogniser can give a plain text."""
    return Recognised(words) if isinstance(words, str) else words


class StandInParts(Parts):
    async def recognise(self, *arguments, **options):
        return as_recognised(await super().recognise(*arguments, **options))

    async def run(self, model, given):
        await asyncio.sleep(0.1)
        return model(given)

    async def tokenise(self, work, characters=None):
        await asyncio.sleep(0)  # a real thread would not keep to the simulated clock
        return work()


def stand_in_engine(answer="You said {}.", word_s=0.02):
    """Returns the engine, its chat model, and a list that gets the length of every audio recognised."""
    recognised = []

    def transcribe(samples, language=None):
        recognised.append(len(samples) / 16000)
        levels = [level for level, _ in groupby(np.round(samples * 10).astype(int).tolist()) if level]
        return " ".join(filter(None, (WORDS[level - 1] for level in levels)))

    def speak(text):
        yield SpokenPiece(text, np.full(round(24000 * SPOKEN_WORD_S * len(text.split())), 0.5, np.float32))

    chat = StandInChat(answer, word_s)
    parts = StandInParts(lambda: lambda frame: float(frame.any()), transcribe, chat, speak, None)
    return CascadeEngine(parts, 2, embedded=False, details={}), chat, recognised
