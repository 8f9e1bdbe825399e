"""Asks a question through Pipecat's OpenAI Realtime service, and saves the spoken answer.

python examples/pipecat_call.py ws://127.0.0.1:8000/v1/realtime question.wav answer.wav [KEY]
"""

import asyncio
import sys

import soundfile
from pipecat.frames.frames import (
    ErrorFrame,
    Frame,
    InputAudioRawFrame,
    LLMRunFrame,
    TTSAudioRawFrame,
    TTSStoppedFrame,
)
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameDirection, FrameProcessor
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.workers.runner import WorkerRunner

PATIENCE_S = 90


class Loudspeaker(FrameProcessor):
    """Takes the place of a transport's output, and collects each reply's sound."""

    def __init__(self) -> None:
        super().__init__()
        self.replies: asyncio.Queue[bytes] = asyncio.Queue()
        self._sound = b""

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        await super().process_frame(frame, direction)
        if isinstance(frame, TTSAudioRawFrame):
            self._sound += frame.audio
        elif isinstance(frame, TTSStoppedFrame) and self._sound:
            self.replies.put_nowait(self._sound)
            self._sound = b""
        await self.push_frame(frame, direction)


async def microphone(worker: PipelineWorker, question: str) -> None:
    """Takes the place of a transport's input: the question and then silence, 20 ms at a time."""
    samples, rate = soundfile.read(question, dtype="int16", always_2d=True)
    sound, size = samples[:, 0].tobytes(), 2 * (rate // 50)
    while True:
        await worker.queue_frame(InputAudioRawFrame(sound[:size].ljust(size, b"\0"), rate, 1))
        sound = sound[size:]
        await asyncio.sleep(0.02)


async def main(url: str, question: str, answer: str, key: str = "unused") -> None:
    heard = events.AudioInput(transcription=events.InputAudioTranscription())
    service = OpenAIRealtimeLLMService(
        base_url=url,  # the one line that differs from a call to OpenAI
        api_key=key,
        settings=OpenAIRealtimeLLMService.Settings(
            system_instruction="You are a voice assistant. Answer in one short sentence.",
            session_properties=events.SessionProperties(audio=events.AudioConfiguration(input=heard)),
        ),
    )
    context = LLMContext([{"role": "user", "content": "Say hello."}])
    user, assistant = LLMContextAggregatorPair(context)
    loudspeaker = Loudspeaker()
    worker = PipelineWorker(Pipeline([user, service, loudspeaker, assistant]))

    @worker.event_handler("on_pipeline_error")
    async def on_error(worker: PipelineWorker, frame: ErrorFrame) -> None:
        await worker.cancel()

    async def converse() -> None:
        await worker.queue_frame(LLMRunFrame())
        await loudspeaker.replies.get()  # the greeting
        speaking = asyncio.create_task(microphone(worker, question))
        sound = await loudspeaker.replies.get()
        speaking.cancel()
        with soundfile.SoundFile(answer, "w", 24_000, 1, "PCM_16") as file:
            file.buffer_write(sound, "int16")
        await worker.stop_when_done()

    runner = WorkerRunner()
    await runner.add_workers(worker)
    conversation = asyncio.create_task(converse())
    await asyncio.wait_for(runner.run(), PATIENCE_S)
    if not conversation.done():
        sys.exit("The call ended without an answer.")
    for message in context.get_messages():
        print(f"{message['role']}: {message['content']}")


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    asyncio.run(main(*sys.argv[1:]))
