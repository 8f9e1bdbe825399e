import asyncio

from agents import set_tracing_disabled
from agents.realtime import RealtimeAgent, RealtimeRunner
from caller import PROMPT, SOCKETS, Caller


async def main():
    set_tracing_disabled(True)
    caller, history = Caller(), []
    runner = RealtimeRunner(RealtimeAgent(name="Assistant", instructions=PROMPT), config={"tracing_disabled": True})
    async with await runner.run(model_config={"url": f"{SOCKETS}/v1/realtime", "api_key": "unused"}) as session:

        async def listen():
            async for event in session:
                assert event.type != "error", event
                if event.type == "audio":
                    caller.hear(event.audio.data)
                elif event.type == "history_updated":
                    history[:] = event.history

        async with asyncio.TaskGroup() as tasks:
            listening = tasks.create_task(listen())
            async for frame in caller.microphone():
                await session.send_audio(frame)
            listening.cancel()
    print(*(part.transcript for item in history for part in item.content))


asyncio.run(main())
