import asyncio
import sys

import aiohttp
from caller import ADDRESS, PROMPT, RATE, Caller
from livekit import rtc
from livekit.agents import Agent, AgentSession
from livekit.agents.voice import io
from livekit.plugins.openai.realtime import GPTLiveModel, RealtimeModel

caller = Caller()


class Microphone(io.AudioInput):
    def __init__(self):
        super().__init__(label="microphone")
        self.frames = asyncio.Queue()

    async def __anext__(self):
        data = await self.frames.get()
        return rtc.AudioFrame(data, RATE, 1, len(data) // 2)


class Loudspeaker(io.AudioOutput):
    def __init__(self):
        super().__init__(label="loudspeaker", capabilities=io.AudioOutputCapabilities(pause=False), sample_rate=RATE)
        self._seconds = 0

    async def capture_frame(self, frame):
        await super().capture_frame(frame)
        self._seconds += frame.duration
        caller.hear(bytes(frame.data))

    def flush(self):
        super().flush()
        self._finish(interrupted=False)

    def clear_buffer(self):
        self._finish(interrupted=True)

    def _finish(self, interrupted):
        if self._seconds:
            self.on_playback_finished(playback_position=self._seconds, interrupted=interrupted)
        self._seconds = 0


async def main(kind):
    async with aiohttp.ClientSession() as http:
        model = {"realtime": RealtimeModel, "live": GPTLiveModel}[kind]
        llm = model(base_url=f"{ADDRESS}/v1", api_key="unused", http_session=http)
        session, errors = AgentSession(llm=llm, vad=None, turn_handling={"turn_detection": "realtime_llm"}), []
        session.on("error", errors.append)
        session.input.audio, session.output.audio = (microphone := Microphone()), Loudspeaker()
        await session.start(Agent(instructions=PROMPT), record=False)
        async for frame in caller.microphone():
            microphone.frames.put_nowait(frame)
        await session.aclose()
    assert not errors, errors
    print(*(item.text_content for item in session.history.items if item.type == "message"))


asyncio.run(main(sys.argv[4]))
