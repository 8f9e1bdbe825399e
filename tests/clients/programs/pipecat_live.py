import asyncio

from caller import PROMPT, RATE, SOCKETS, Caller
from pipecat.frames.frames import InputAudioRawFrame, LLMRunFrame, OutputAudioRawFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.live.llm import OpenAILiveLLMService
from pipecat.workers.runner import WorkerRunner

caller = Caller()


class Loudspeaker(FrameProcessor):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, OutputAudioRawFrame):
            caller.hear(frame.audio)
        await self.push_frame(frame, direction)


async def main():
    settings = OpenAILiveLLMService.Settings(system_instruction=PROMPT)
    service = OpenAILiveLLMService(base_url=f"{SOCKETS}/v1/live/sessions", api_key="unused", settings=settings)
    user, assistant = LLMContextAggregatorPair(context := LLMContext())
    worker, started, errors = PipelineWorker(Pipeline([user, service, Loudspeaker(), assistant])), asyncio.Event(), []
    worker.add_event_handler("on_pipeline_error", lambda _, frame: errors.append(frame))
    service.add_event_handler("on_session_started", lambda *_: started.set())

    async def converse():
        await worker.queue_frame(LLMRunFrame())
        await started.wait()
        async for frame in caller.microphone():
            await worker.queue_frame(InputAudioRawFrame(frame, RATE, 1))
        await worker.stop_when_done()

    runner = WorkerRunner()
    await runner.add_workers(worker)
    await asyncio.gather(runner.run(), converse())
    assert not errors, errors
    print(*(message["content"] for message in context.get_messages()))


asyncio.run(main())
