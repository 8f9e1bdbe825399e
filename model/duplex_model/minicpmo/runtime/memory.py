"""How many calls fit, and how large each pool is."""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from duplex_model.errors import StartupError
from duplex_model.minicpmo.config import AudioConfig, DecoderConfig, ModelConfig
from duplex_model.minicpmo.runtime.llm import CHAT_TOKENS

GIB = 1 << 30
MAX_UNIT_TOKENS = 2304
"""The most that one unit adds to a context before eviction: its input, its answer and its markers."""

PROMPT_COPY_TOKENS = 160
"""Reserved beyond a call's window, for the prompt's RoPE-shifted copy."""

TOOL_PASS_TOKENS = CHAT_TOKENS + 256
"""Reserved for the chats that hold no slot: the longest one and its answer, or several of the usual length."""

FEW_CALLS = 4
"""What a small GPU can hold. Up to here, tool passes get the memory that is left, and cost no call its slot."""

CACHED_VOICES = 8
_UNSPENT_BYTES = GIB  # pools grow towards their peaks only while this much stays free, since graphs are an estimate
_FIRST_CUT_BYTES = GIB // 4
_UNIT_TOKENS = 32  # reserved for the unit in progress
_TURN_TOKENS = 300, 1800  # in the speech decoder's cache: on average, and after a minute
_VOICE_SCALE = 500 / 300  # the longest voice clip against the typical one, which Token2Wav's pools count in
_PINNED_PER_PARKED = 1.5  # a context keeps its copy on the host during its own unit too
_MOST_PARKED = 0.5  # of the contexts, since those of the calls in mid-unit must be on the device
_LEAST_PARKED_WINDOW = 2000  # shorter ones would take too many moves, and each costs Python
_LINK_SHARE = 0.65  # that fetching every parked window once a second may take
_DEVIATIONS = 2.5  # of margin, where a pool is sized for what all calls together are likely to need


@dataclass(frozen=True)
class Pools:
    llm_pages: int
    tool_pages: int  # of those
    audio_pages: int
    tts_pages: int
    speakers: int
    voices: int
    parked_pages: int = 0  # of the calls' windows, for which the LLM's pool has no room

    @property
    def pinned_pages(self) -> int:
        return math.ceil(_PINNED_PER_PARKED * self.parked_pages)


@dataclass(frozen=True)
class MemoryPlan:
    calls: int
    pools: Pools
    sizes: dict[str, int]  # bytes, by what they are for
    pinned_bytes: int = 0  # of the host's memory

    @property
    def total_bytes(self) -> int:
        return sum(self.sizes.values())

    def __str__(self) -> str:
        sizes = self.sizes | {"total": self.total_bytes}
        sizes["parked on the host"] = self.pinned_bytes
        rows = [f"{name:<18}{size / GIB:6.2f} GiB" for name, size in sizes.items() if size]
        return "\n    ".join(["Memory plan:", *rows, f"{'calls admitted':<18}{self.calls:6}"])


@dataclass(frozen=True)
class Host:
    """What the machine has for parking contexts."""

    free_bytes: int = 0
    link_bytes_per_s: float = 0

    @property
    def parked_bytes(self) -> float:
        return min(self.free_bytes / _PINNED_PER_PARKED, _LINK_SHARE * self.link_bytes_per_s)


@dataclass(frozen=True)
class Planner:
    config: ModelConfig
    window_tokens: int
    value_bytes: int
    llm_value_bytes: int  # also of the audio encoder's cache
    weight_bytes: int
    working_bytes: Callable[[int], int]  # by the number of calls
    token2wav_bytes: Callable[[Pools], int] | None  # None without speech
    whisper_bytes: int = 0
    host: Host = field(default_factory=Host)

    def plan(self, free_bytes: int, wanted: int | None, most: int, *, capped: bool = False) -> MemoryPlan:
        """Admits `wanted` calls, or as many as fit up to `most`.

        A call's window is reserved, on the device or else on the host. The other pools are sized for likely use, and
        for their peaks if there is room.
        """

        def least(calls: int) -> MemoryPlan:
            return self._for(calls, 0, TOOL_PASS_TOKENS if calls > FEW_CALLS else 0, self._most_parked(calls))

        calls = next((n for n in range(wanted or most, 0, -1) if least(n).total_bytes <= free_bytes), 0)
        if calls < (wanted or 1):
            fixes = [f"pass --max-calls {calls}"] if calls else [] if capped else ["use a device with more memory"]
            if self.weight_bytes + self.working_bytes(1) < free_bytes:
                fixes += ["lower --window-tokens", *(["pass --no-speech"] if self.token2wav_bytes else [])]
            limit = f"--gpu-memory allows {free_bytes / GIB:.1f}" if capped else f"{free_bytes / GIB:.1f} GiB are free"
            raise StartupError(
                f"There is too little memory: the model and {wanted or 1} call{'s' if (wanted or 1) > 1 else ''} "
                f"need {least(wanted or 1).total_bytes / GIB:.1f} GiB, and {limit}.",
                f"{', or '.join(['Raise --gpu-memory' if capped else 'Free some memory', *fixes])}.",
            )
        tool_pages = least(calls).pools.tool_pages
        unparked_bytes = self._for(calls, 0, tool_pages, 0).total_bytes
        spare_pages = (free_bytes - unparked_bytes - _FIRST_CUT_BYTES) // self._llm_page_bytes
        if unparked_bytes > free_bytes:
            return self._for(calls, 0, tool_pages, min(-spare_pages, self._most_parked(calls)))
        tool_pages = min(TOOL_PASS_TOKENS, tool_pages + max(0, spare_pages))
        return self._largest(self._for(calls, 0, tool_pages, 0), free_bytes - _UNSPENT_BYTES, range(101))

    def fallbacks(self, plan: MemoryPlan) -> Iterator[MemoryPlan]:
        """Ever smaller plans with the same calls and reservations. The pools that shrink can overflow to the host."""
        cut = max(_FIRST_CUT_BYTES, plan.total_bytes // 64)
        while True:
            smaller = self._largest(plan, plan.total_bytes - cut, range(-100, 101))
            if smaller.total_bytes >= plan.total_bytes:
                return
            yield (plan := smaller)
            cut *= 2

    @property
    def _llm_page_bytes(self) -> int:
        return _page_values(self.config.llm) * self.llm_value_bytes

    @property
    def _reserved_tokens(self) -> int:
        return self.window_tokens + PROMPT_COPY_TOKENS + _UNIT_TOKENS

    def _most_parked(self, calls: int) -> int:
        """In pages."""
        windows = int(_MOST_PARKED * calls) if self.window_tokens >= _LEAST_PARKED_WINDOW else 0
        return min(windows * self._reserved_tokens, int(self.host.parked_bytes / self._llm_page_bytes))

    def _largest(self, like: MemoryPlan, room_bytes: int, percents: range) -> MemoryPlan:
        """The plan with the same reservations and the most headroom that fits, or else with the least."""

        def having(percent: int) -> MemoryPlan:
            return self._for(like.calls, percent / 100, like.pools.tool_pages, like.pools.parked_pages)

        fitting = bisect_right(percents, room_bytes, key=lambda percent: having(percent).total_bytes)
        return having(percents[max(0, fitting - 1)])

    def _for(self, calls: int, headroom: float, tool_pages: int, parked_pages: int) -> MemoryPlan:
        """A pool has its likely use at a `headroom` of 0, its peak at 1, and only the largest single request at -1."""
        config, speech = self.config, self.token2wav_bytes is not None

        def between(usual: float, peak: float) -> int:
            return math.ceil(usual + headroom * (usual if headroom < 0 else max(0, peak - usual)))

        def likely(mean: float, deviation: float, peak: float) -> float:
            return min(calls * peak, calls * mean + _DEVIATIONS * deviation * math.sqrt(calls))

        window, positions = self._reserved_tokens, config.audio.positions
        speakers = likely(0.5, 0.5, 1) if speech else 0
        audio = between(likely(positions / 2, positions / math.sqrt(12), positions), (calls + 1) * positions)
        turns = between(speakers * _TURN_TOKENS[0], calls * _TURN_TOKENS[1])
        reserved = calls * window - parked_pages + tool_pages
        pools = Pools(
            llm_pages=max(reserved + between(0, MAX_UNIT_TOKENS), window + MAX_UNIT_TOKENS),
            tool_pages=tool_pages,
            audio_pages=max(audio, positions),
            tts_pages=max(turns, config.tts.positions) if speech else 0,
            speakers=between(speakers, calls * _VOICE_SCALE) if speech else 0,
            voices=between(min(calls, 2), calls * _VOICE_SCALE),
            parked_pages=parked_pages,
        )
        sizes = {
            "weights": self.weight_bytes,
            "graphs, workspace": self.working_bytes(calls),
            "LLM pool": (pools.llm_pages - tool_pages) * self._llm_page_bytes,
            "tool passes": tool_pages * self._llm_page_bytes,
            "audio pool": pools.audio_pages * _page_values(config.audio) * self.llm_value_bytes,
            "TTS pool": pools.tts_pages * _page_values(config.tts.decoder) * self.value_bytes,
            "Token2Wav pools": self.token2wav_bytes(pools) if self.token2wav_bytes else 0,
            "recogniser": self.whisper_bytes,
        }
        return MemoryPlan(calls, pools, sizes, pools.pinned_pages * self._llm_page_bytes)


def _page_values(config: DecoderConfig | AudioConfig) -> int:
    return config.layers * math.prod(config.page_shape)
