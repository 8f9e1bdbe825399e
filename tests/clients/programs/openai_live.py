import asyncio
import base64

from caller import ADDRESS, PROMPT, SOCKETS, Caller
from openai import AsyncOpenAI


async def main():
    caller = Caller()
    async with (
        AsyncOpenAI(api_key="unused", base_url=f"{ADDRESS}/v1", websocket_base_url=f"{SOCKETS}/v1") as client,
        client.live.connect() as call,
    ):

        async def speak():
            async for frame in caller.microphone():
                await call.session.input_audio.append(audio=base64.b64encode(frame).decode())
            await call.session.close()

        await call.session.start(session={"model": "gpt-live-1", "instructions": PROMPT})
        async for event in call:
            if event.type == "session.started":
                speaking = asyncio.create_task(speak())
            elif event.type == "session.output_audio.delta":
                caller.hear(base64.b64decode(event.delta))
            elif event.type.endswith("transcript.delta"):
                print(event.delta, end="")
        await speaking


asyncio.run(main())
