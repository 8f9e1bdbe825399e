"""A cache of Token2Wav's state after each voice's prompt."""

import asyncio
import hashlib
from concurrent.futures import ThreadPoolExecutor

from duplex_model.engine import Samples
from duplex_model.minicpmo.runtime.stages import Job
from duplex_model.minicpmo.runtime.token2wav import Prime, Token2WavStage, VoiceState
from duplex_model.minicpmo.voice_frontend import Frontend


class VoiceCache:
    """Keeps the voices used last. A call holds a fork, so dropping a voice harms none that speaks in it."""

    def __init__(self, frontend: Frontend, stage: Token2WavStage, capacity: int) -> None:
        self._frontend, self._stage, self._capacity = frontend, stage, capacity
        self._thread = ThreadPoolExecutor(1, "voice-frontend")  # newcomers' voices may not take every core
        self._states: dict[bytes, VoiceState] = {}  # the one used longest ago comes first

    async def open(self, job: Job, clip: Samples) -> VoiceState:
        """The caller owns the result and must clear it."""
        key = hashlib.sha256(clip.tobytes()).digest()
        if key not in self._states:
            state = await self._prime(job, clip)
            if self._states.setdefault(key, state) is not state:
                state.clear()  # another call brought the same voice meanwhile
        self._states[key] = self._states.pop(key)
        if len(self._states) > self._capacity:
            self._states.pop(next(iter(self._states))).clear()
            job.runtime.trims["voices"] += 1
        return self._states[key].fork()

    async def _prime(self, job: Job, clip: Samples) -> VoiceState:
        prompt = await asyncio.get_running_loop().run_in_executor(self._thread, self._frontend, clip)
        state = self._stage.new_state()
        try:
            await job.run(self._stage, Prime(prompt, state))
        except BaseException:
            state.clear()
            raise
        return state
