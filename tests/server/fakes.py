"""An engine without a model, which tests steer through a call's settings.

python -m tests.server.fakes [FLAGS]    runs the real program on this engine
"""

import asyncio
import os
import sys
from functools import partial

import numpy as np

from duplex_model.engine import (
    INPUT_RATE,
    OUTPUT_RATE,
    Audio,
    EndOfInput,
    EngineInfo,
    Frames,
    Interrupt,
    ReplyChunk,
    Text,
    Transcript,
    UnitResult,
    Usage,
)
from duplex_model.errors import BadInputError, EngineFullError, StartupError
from duplex_model.messages import Finished, Piece

PROGRAM = (sys.executable, "-m", "tests.server.fakes")
PROMPT_USAGE = Usage(input_text_tokens=7)


class FakeConversation:
    """Speaks for each second that has sound, at that second's peak level, and ends its turn at silence.

    Settings: `stuck` never takes input, `fail_at` breaks at that unit, `exit_at` ends the process there, and
    `speech_s` is the length of each piece of speech. With `paced` it answers a second of sound, or a text, as the CPU
    engine does: with a transcript and a whole reply in separate chunks.
    """

    prompt_usage = PROMPT_USAGE

    def __init__(self, engine, options):
        self.options = options
        self.received = []
        self.closed = False
        self._engine = engine
        self._outputs = asyncio.Queue(2)
        self._pending = np.zeros(0, np.float32)
        self._units = self._frames = self._replies = 0
        self._speaking = self._interrupted = False

    async def send(self, item):
        if self.options.settings.get("stuck"):
            await asyncio.Event().wait()
        self.received.append(item)
        match item:
            case Interrupt():
                self._interrupted = True
            case Frames(images):
                self._frames = len(images)
            case Text(text):
                await self._reply(text, 0.5)
            case EndOfInput():
                await self._outputs.put(None)
            case Audio(samples, input_id):
                self._pending = np.concatenate([self._pending, samples])
                while len(self._pending) >= INPUT_RATE:
                    unit, self._pending = np.split(self._pending, [INPUT_RATE])
                    result = self._answer(float(np.abs(unit).max()), input_id)
                    if self.options.settings.get("paced"):
                        await self._pace(result)
                    else:
                        await self._outputs.put(result)

    async def _pace(self, unit):
        if not unit.listening:
            await self._outputs.put(Transcript("sound", turn=unit.index))
            await self._reply(unit.chunk.text, unit.chunk.audio[0], heard_s=unit.heard_s - 0.5)
        self._speaking = False
        await self._outputs.put(UnitResult(unit.index, unit.listening, heard_s=unit.heard_s))

    async def _reply(self, text, level, heard_s=0):
        self._replies += not self._speaking
        self._speaking, piece = False, np.full(OUTPUT_RATE // 2, level, np.float32)
        await self._outputs.put(ReplyChunk(self._replies, text, piece, heard_s=heard_s))
        await self._outputs.put(ReplyChunk(self._replies, "", piece, last=True, heard_s=heard_s))

    def _answer(self, level, input_id):
        speaking, heard_s, chunk = level > 0.01 and not self._interrupted, self._units + 1, None
        if speaking:
            self._replies += not self._speaking
            text = f" {self._engine.word} {self._units}" + " seen" * self._frames
            audio = np.full(int(float(self.options.settings.get("speech_s", 1)) * OUTPUT_RATE), level, np.float32)
            chunk = ReplyChunk(self._replies, text, audio, heard_s=heard_s)
        elif self._speaking:
            chunk = ReplyChunk(self._replies, last=True, interrupted=True, heard_s=heard_s)
        unit = UnitResult(
            index=self._units,
            listening=not speaking,
            reply=chunk and chunk.reply,
            chunk=chunk,
            usage=Usage(input_audio_tokens=10, output_text_tokens=2 * speaking),
            timings_ms={"prefill": 1.0, "total": 3.0},
            input_id=input_id,
            heard_s=heard_s,
        )
        self._units += 1
        self._speaking, self._interrupted, self._frames = speaking, False, 0
        return unit

    async def outputs(self):
        while (output := await self._outputs.get()) is not None:
            index = getattr(output, "index", None)
            if index == self.options.settings.get("fail_at", -1):
                raise KeyError("a secret of the server")
            if index == self.options.settings.get("exit_at", -1):
                os._exit(3)
            yield output

    async def close(self):
        self._engine.free_calls += not self.closed
        self.closed = True


class FakeEngine:
    def __init__(self, max_calls=4, word="unit"):
        self.word = word
        details = {"pid": os.getpid()}
        self.info = EngineInfo(
            "fake", max_calls, vision=True, speech=True, voice_cloning=True, transcripts=True, details=details
        )
        self.free_calls = max_calls
        self.conversations = []
        self.chats = []
        self.open_chats = 0
        self.script = None

    def vitals(self):
        return {"free_calls": self.free_calls}

    def take_batches(self):
        return {}

    async def open(self, options):
        if options.settings.get("refuse"):
            raise BadInputError("refuse must be off.")
        if not self.free_calls:
            raise EngineFullError("No room.")
        self.free_calls -= 1
        await asyncio.sleep(0)
        self.conversations.append(FakeConversation(self, options))
        return self.conversations[-1]

    async def check(self, options):
        pass

    async def chat(self, request):
        """Repeats the last message's words, or follows `script`: outputs, errors to raise and events to wait for."""
        self.chats.append(request)
        self.open_chats += 1
        try:
            for item in echo(request) if self.script is None else self.script:
                await asyncio.sleep(0)
                if isinstance(item, Exception):
                    raise item
                if isinstance(item, asyncio.Event):
                    await item.wait()
                else:
                    yield item
        finally:
            self.open_chats -= 1

    async def close(self):
        pass


def unit_with(index, chunk, **fields):
    """A full-duplex unit in which the engine said `chunk`."""
    return UnitResult(index, chunk.interrupted, chunk.reply, chunk, **fields)


def echo(request):
    """A piece for each word, with a tenth of a second of sound if that is asked for."""
    words = (
        request.read_aloud or " ".join(part for part in request.messages[-1].parts if isinstance(part, str))
    ).split()
    said = words[: request.settings.get("max_turn_tokens")]
    sound = (
        np.full(OUTPUT_RATE // 10, 0.25, np.float32)
        if request.read_aloud or request.settings.get("generate_audio")
        else None
    )
    yield from (Piece(f" {word}" if index else word, sound) for index, word in enumerate(said))
    yield Finished(PROMPT_USAGE + Usage(output_text_tokens=len(said)), whole=said == words)


async def load(model="", max_calls=None):
    """`model` picks a way for loading to go wrong. `knowing` gives an engine that writes Paris, and hums."""
    match model:
        case "refused":
            raise StartupError("There is no model.", "Fetch one.")
        case "buggy":
            raise KeyError("oops")
        case "crashing":
            os._exit(9)
        case "endless":
            print("loading", file=sys.stderr, flush=True)
            os.read(os.pipe()[0], 1)  # holds the event loop, as a real load does
    return FakeEngine(max_calls or 4, "Paris" if model == "knowing" else "unit")


if __name__ == "__main__":
    from duplex_server.cli import commands
    from tests.server import fakes

    os.environ.setdefault("DUPLEX_NO_RECOGNISER", "1")
    commands.engine_factory = lambda choice: partial(
        fakes.load, choice.cascade.llm_model or choice.minicpmo.model, choice.minicpmo.max_calls
    )
    commands.main()
