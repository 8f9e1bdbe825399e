"""Measures the end of a turn on recordings: every pause with the server's own models, and some turns in live calls."""

import asyncio
import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from urllib.parse import urlencode

import numpy as np
import soxr
from websockets.asyncio.client import ClientConnection
from websockets.exceptions import WebSocketException

from duplex_bench.client.address import Address
from duplex_bench.client.connection import open_socket
from duplex_bench.errors import BenchError
from duplex_bench.load.gauges import Check
from duplex_bench.results import cut_offs
from duplex_bench.results.cut_offs import Point, Silence
from duplex_bench.suites.agent.events import receive, send
from duplex_bench.suites.turns.pauses import Aligner, Turn
from duplex_bench.suites.turns.recordings import Content, Recording
from duplex_model.cascade.options import CascadeOptions
from duplex_model.engine import INPUT_RATE, OUTPUT_RATE, Recognised, Samples
from duplex_model.resources import usable_cores
from duplex_model.speech.activity import FRAME_SAMPLES, VoiceActivity, whole_frames
from duplex_model.speech.end_of_turn import WAITS, ModelledEnd, chance_of_end, is_unfinished
from duplex_model.speech.recognition import MAX_SECONDS, Recogniser
from duplex_model.speech.turn_model import load_turn_model
from duplex_model.speech.turns import FRAME_MS, MARGIN_FRAMES, Cue, SilenceTimeout, TurnDetector
from duplex_server.media.audio_codecs import encode_pcm16
from duplex_server.protocols.wire_json import base64_text

COMMITTED_MS = 500
HEADINGS = "Turns end by", "cut off", "mean wait, ms", "median, ms"
TIMER, MODEL, WITH_WORDS = "the timer", "the model", "the model and the words"
_CHUNK = OUTPUT_RATE // 25
_TAIL_S = 12  # longer than any wait


@dataclass(frozen=True)
class LiveEnd:
    name: str
    after: str  # the word after which a pause was put, if any
    cut_off: bool
    committed_ms: float | None  # from its last speech. None: never


@dataclass
class Ends:
    """The silences are measured in the bench's process, so their waits leave out the models' time and the network."""

    turn_model: str
    turns: int
    inserted: int  # pauses
    pause_ms: int
    auc: float | None
    settings: dict[str, Point]
    curves: dict[str, list[Point]]
    silences: list[Silence]
    live: list[LiveEnd] = field(default_factory=list)


def turns_of(recordings: Sequence[Recording], pause_ms: int, progress: Callable[[str], None]) -> list[Turn]:
    """Each has one pause put in, if it has a word for that."""
    turns, aligner = [Turn.of(each) for each in recordings if each.content == Content.TURNS], Aligner()
    if not turns:
        raise BenchError("None of these recordings is a whole turn.")
    if pause_ms:
        progress(f"Putting pauses into {len(turns)} turns.")
        turns = [aligner.with_pause(turn, pause_ms / 1000) or turn for turn in turns]
    return turns


def silences_of(
    turn: Turn,
    activity: Callable[[Samples], float],
    score: Callable[[Samples], float],
    read: Callable[[Samples], Recognised],
) -> list[Silence]:
    """Those that a server would judge. The last is the true end."""
    samples, policy = turn.with_tail(1), ModelledEnd(WAITS["medium"])
    detector, began, faded = TurnDetector(SilenceTimeout(10**9)), None, 0
    found: list[tuple[int, float, Recognised]] = []
    lengths: list[int] = []
    for index, frame in enumerate(whole_frames(samples[:0], samples)[0]):
        cue, now = detector.step(activity(frame)), (index + 1) * FRAME_SAMPLES
        policy.add(frame, detector)
        if cue is Cue.SPEECH and began is None:
            began = max(0, now - (MARGIN_FRAMES + 1) * FRAME_SAMPLES)
        faded = now if detector.silence_ms == FRAME_MS else faded  # where the CPU engine starts to recognise
        if candidate := policy.new_candidate(detector):
            words = read(samples[began:faded][-MAX_SECONDS * INPUT_RATE :])
            found.append((now - detector.silence_ms * INPUT_RATE // 1000, score(candidate.samples), words))
            lengths.append(0)
        if policy.candidate:
            lengths[-1] = max(lengths[-1], detector.silence_ms)
    silences = [
        Silence(ms, probability, words.text, doubtful_end=words.doubtful_end)
        for ms, (_, probability, words) in zip(lengths, found, strict=True)
    ]
    if found:
        silences[-1] = replace(silences[-1], ms=None, lag_ms=1000 * (found[-1][0] - turn.end) / INPUT_RATE)
    return silences


def measure(turns: Sequence[Turn], pause_ms: int, turn_model: str, progress: Callable[[str], None]) -> Ends:
    model, activity = load_turn_model(turn_model), VoiceActivity.load()
    recogniser = Recogniser.load(CascadeOptions.asr_model, CascadeOptions.asr_language, usable_cores())
    silences: list[Silence] = []
    for number, turn in enumerate(turns, 1):
        silences += silences_of(turn, activity.stream(), model.probability, recogniser.recognise)
        if number % 25 == 0:
            progress(f"{number} of {len(turns)} turns.")
    if not silences:
        raise BenchError("The voice detector finds no speech in these recordings.")
    return summarise(model.name, turns, pause_ms, silences)


def summarise(turn_model: str, turns: Sequence[Turn], pause_ms: int, silences: list[Silence]) -> Ends:
    waits = WAITS["medium"]
    worded = [
        replace(each, probability=chance_of_end(each.probability, Recognised(each.words, each.doubtful_end)) or 0)
        for each in silences
    ]
    settings = {
        TIMER: cut_offs.point(silences, lambda _: waits.timer_ms),
        MODEL: cut_offs.point(silences, lambda each: waits.choose(each.probability, False)),
        WITH_WORDS: cut_offs.point(worded, lambda each: waits.choose(each.probability, is_unfinished(each.words))),
    }
    curves = {
        TIMER: cut_offs.timer_curve(silences),
        MODEL: cut_offs.model_curve(silences),
        WITH_WORDS: cut_offs.model_curve(worded, with_words=True),
    }
    inserted = sum(bool(turn.after) for turn in turns)
    return Ends(turn_model, len(turns), inserted, pause_ms, cut_offs.auc(silences), settings, curves, silences)


def call(
    address: Address, turns: Sequence[Turn], config: Mapping[str, object], progress: Callable[[str], None]
) -> Iterator[LiveEnd]:
    url = address.socket_url(f"/v1/realtime?{urlencode({'model': 'any', **config})}")
    for number, turn in enumerate(turns, 1):
        try:
            yield asyncio.run(_say(address, url, turn))
        except (OSError, WebSocketException) as error:
            raise BenchError(f"A call failed: {str(error) or 'it got no answer'}.") from error
        if number % 10 == 0:
            progress(f"{number} of {len(turns)} live turns.")


async def _say(address: Address, url: str, turn: Turn) -> LiveEnd:
    clock, end_s = asyncio.get_running_loop().time, turn.end / INPUT_RATE
    sound = soxr.resample(turn.with_tail(_TAIL_S), INPUT_RATE, OUTPUT_RATE).clip(-1, 1)
    stops: list[tuple[float, float]] = []  # each with its place in the audio, and when it arrived

    async def listen(socket: ClientConnection) -> None:
        while not stops or stops[-1][0] < end_s:
            if (event := await receive(socket))["type"] == "input_audio_buffer.speech_stopped":
                stops.append((event["audio_end_ms"] / 1000, clock()))

    async with open_socket(address, url) as socket:
        await send(socket, "session.update", session={"audio": {"input": {"transcription": {}}}})
        while (await receive(socket))["type"] != "session.updated":
            pass
        listening, began = asyncio.create_task(listen(socket)), clock()
        try:
            pieces = np.split(sound, range(_CHUNK, len(sound), _CHUNK))
            for sent, piece in enumerate(itertools.takewhile(lambda _: not listening.done(), pieces), 1):
                await asyncio.sleep(began + sent * _CHUNK / OUTPUT_RATE - clock())
                await send(socket, "input_audio_buffer.append", audio=base64_text(encode_pcm16(piece)))
            if listening.done():
                listening.result()
        finally:
            listening.cancel()
    committed_ms = next((round(1000 * (at - began - end_s)) for place_s, at in stops if place_s >= end_s), None)
    return LiveEnd(turn.name, turn.after, any(place_s < end_s for place_s, _ in stops), committed_ms)


def checks(ends: Ends) -> Iterator[Check]:
    if paused := [each for each in ends.live if each.after]:
        cut = sum(each.cut_off for each in paused)
        name = f"Live turns that are cut off at a pause of {ends.pause_ms} ms: ≤ a third"
        yield Check(name, f"{cut} of {len(paused)}", 3 * cut <= len(paused))
    if times := [math.inf if each.committed_ms is None else each.committed_ms for each in ends.live]:
        median_ms = statistics.median(times)
        measured = f"{median_ms:.0f} ms, and {statistics.fmean(times):.0f} ms on average"
        yield Check(f"Median end of speech to commit ≤ {COMMITTED_MS} ms", measured, median_ms <= COMMITTED_MS)


def rows(ends: Ends) -> Iterator[tuple[str, ...]]:
    for name, each in ends.settings.items():
        yield name, f"{each.cut_off_share:.0%}", f"{each.mean_wait_ms:.0f}", f"{each.median_wait_ms:.0f}"


def describe(ends: Ends) -> str:
    pauses = sum(each.ms is not None for each in ends.silences)
    text = f"{ends.turn_model} on {ends.turns} turns with {pauses} pauses"
    text += "." if ends.auc is None else f"; AUC {ends.auc:.2f}."
    if ends.inserted:
        text += f" {ends.inserted} were put in, each of {ends.pause_ms} ms. Those are not real hesitations."
    return text
