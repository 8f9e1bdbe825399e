"""A whole call with the stand-in engine, in simulated time."""

import asyncio
from dataclasses import dataclass

import numpy as np

from duplex_model.engine import (
    Audio,
    CallOptions,
    EndOfInput,
    ReplyChunk,
)
from duplex_model.speech.activity import whole_frames
from tests.clock import simulate
from tests.model.cascade.stand_ins import stand_in_engine

LONG = "First we count a little, then we count some more, then we count again, and at last we rest."


@dataclass
class Call:
    timed: list  # of (time, output)
    chat: object
    recognised: list

    def of(self, kind):
        return [output for _, output in self.timed if isinstance(output, kind)]

    @property
    def pieces(self):
        return [(at, chunk) for at, chunk in self.timed if isinstance(chunk, ReplyChunk) and chunk.audio is not None]

    @property
    def replies(self):
        replies, text = [], ""
        for chunk in self.of(ReplyChunk):
            text += chunk.text
            if chunk.last:
                replies, text = [*replies, text], ""
        assert not text
        return replies

    @property
    def remembered(self):
        """The turns in the last request."""
        return [message.text for message in self.chat.requests[-1] if message.role != "system"]


def call(
    *inputs, answer="You said {}.", word_s=0.02, live=True, chunk_s=0.04, tools=(), preamble="", vad=False, **settings
):
    """With `vad` the audio comes with speech probabilities, in which the word "three" is not speech."""

    async def run():
        engine, chat, recognised = stand_in_engine(answer, word_s)
        chat.preamble = preamble
        conversation = await engine.open(CallOptions("Be brief.", settings=settings, tools=tools))
        loop = asyncio.get_running_loop()

        unframed = np.zeros(0, np.float32)

        def audio(samples):
            nonlocal unframed
            frames, unframed = whole_frames(unframed, samples)
            return Audio(samples, speech=tuple(float(0 < frame.max() < 0.35) for frame in frames) if vad else None)

        async def send():
            for item in inputs:
                if isinstance(item, float):
                    await asyncio.sleep(item)
                    continue
                if not isinstance(item, np.ndarray):
                    await conversation.send(item)
                    continue
                for start in range(0, len(item), step := round(16000 * chunk_s)):
                    await asyncio.sleep(len(item[start : start + step]) / 16000 * live)
                    await conversation.send(audio(item[start : start + step]))
            await conversation.send(EndOfInput())

        sending = asyncio.create_task(send())
        try:
            timed = [(loop.time(), output) async for output in conversation.outputs()]
        finally:
            await sending
            await engine.close()
            assert (chat.running, chat.open_chats, len(asyncio.all_tasks())) == (0, 0, 1)
        return Call(timed, chat, recognised)

    return simulate(run())
