"""How many calls fit, and how large each pool is."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from duplex_model.errors import StartupError
from duplex_model.minicpmo.config import AudioConfig, DecoderConfig, ModelConfig

GIB = 1 << 30
MAX_UNIT_TOKENS = 2304
"""The most that one unit adds to a context before eviction: its input, its answer and its markers."""

PROMPT_COPY_TOKENS = 160
"""Reserved beyond a call's window, for the prompt's RoPE-shifted copy."""

CACHED_VOICES = 8
_UNIT_TOKENS = 32  # reserved for the unit in progress
_TURN_TOKENS = 300, 1800  # in the speech decoder's cache: on average, and after a minute
_VOICE_SCALE = 500 / 300  # the longest voice clip against the typical one, which Token2Wav's pools count in
_DEVIATIONS = 2.5  # of margin, where a pool is sized for what all calls together are likely to need


@dataclass(frozen=True)
class Pools:
    llm_pages: int
    audio_pages: int
    tts_pages: int
    speakers: int
    voices: int


@dataclass(frozen=True)
class MemoryPlan:
    calls: int
    pools: Pools
    sizes: dict[str, int]  # bytes, by what they are for

    def __str__(self) -> str:
        sizes = self.sizes | {"total": sum(self.sizes.values())}
        rows = [f"{name:<16}{size / GIB:6.2f} GiB" for name, size in sizes.items() if size]
        return "\n    ".join(["Memory plan:", *rows, f"{'calls admitted':<16}{self.calls:6}"])


@dataclass(frozen=True)
class Planner:
    config: ModelConfig
    window_tokens: int
    value_bytes: int
    llm_value_bytes: int
    weight_bytes: int
    working_bytes: Callable[[int], int]  # by the number of calls
    token2wav_bytes: Callable[[Pools], int] | None  # None without speech

    def plan(self, free_bytes: int, wanted: int | None, most: int, *, capped: bool = False) -> MemoryPlan:
        """Admits `wanted` calls, or as many as fit up to `most`.

        A call's window is reserved. The other pools are sized for likely use, and for their peaks if there is room.
        """

        def fits(plan: MemoryPlan) -> bool:
            return sum(plan.sizes.values()) <= free_bytes

        calls = next((n for n in range(wanted or most, 0, -1) if fits(self._for(n, 0))), 0)
        if calls < (wanted or 1):
            need = sum(self._for(wanted or 1, 0).sizes.values())
            fixes = [f"pass --max-calls {calls}"] if calls else [] if capped else ["use a device with more memory"]
            if self.weight_bytes + self.working_bytes(1) < free_bytes:
                fixes += ["lower --window-tokens", *(["pass --no-speech"] if self.token2wav_bytes else [])]
            limit = f"--gpu-memory allows {free_bytes / GIB:.1f}" if capped else f"{free_bytes / GIB:.1f} GiB are free"
            raise StartupError(
                f"There is too little memory: the model and {wanted or 1} call{'s' if (wanted or 1) > 1 else ''} "
                f"need {need / GIB:.1f} GiB, and {limit}.",
                f"{', or '.join(['Raise --gpu-memory' if capped else 'Free some memory', *fixes])}.",
            )
        return next(plan for percent in range(100, -1, -1) if fits(plan := self._for(calls, percent / 100)))

    def _for(self, calls: int, headroom: float) -> MemoryPlan:
        """Every pool holds the largest single request, whatever the number of calls."""
        config, speech = self.config, self.token2wav_bytes is not None

        def between(least: float, peak: float) -> int:
            return math.ceil(least + headroom * max(0, peak - least))

        def likely(mean: float, deviation: float, peak: float) -> float:
            return min(calls * peak, calls * mean + _DEVIATIONS * deviation * math.sqrt(calls))

        window, positions = self.window_tokens + PROMPT_COPY_TOKENS + _UNIT_TOKENS, config.audio.positions
        speakers = likely(0.5, 0.5, 1) if speech else 0
        turns = between(speakers * _TURN_TOKENS[0], calls * _TURN_TOKENS[1])
        pools = Pools(
            llm_pages=max(between(calls * window, calls * window + MAX_UNIT_TOKENS), window + MAX_UNIT_TOKENS),
            audio_pages=between(likely(positions / 2, positions / math.sqrt(12), positions), (calls + 1) * positions),
            tts_pages=max(turns, config.tts.positions) if speech else 0,
            speakers=between(speakers, calls * _VOICE_SCALE) if speech else 0,
            voices=between(min(calls, 2), calls * _VOICE_SCALE),
        )
        sizes = {
            "weights": self.weight_bytes,
            "working memory": self.working_bytes(calls),
            "LLM pool": pools.llm_pages * _page_values(config.llm) * self.llm_value_bytes,
            "audio pool": pools.audio_pages * _page_values(config.audio) * self.value_bytes,
            "TTS pool": pools.tts_pages * _page_values(config.tts.decoder) * self.value_bytes,
            "Token2Wav pools": self.token2wav_bytes(pools) if self.token2wav_bytes else 0,
        }
        return MemoryPlan(calls, pools, sizes)


def _page_values(config: DecoderConfig | AudioConfig) -> int:
    return config.layers * math.prod(config.page_shape)
