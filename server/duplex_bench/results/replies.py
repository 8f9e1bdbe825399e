"""What callers heard in answer to what they said: latency, gaps, cuts, transcripts and half-duplex turns."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise, zip_longest

import numpy as np

from duplex_bench.errors import BenchError
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.call_log import CallLog, ReplyStart
from duplex_bench.simulation.clips import EncodedClip, Span
from duplex_bench.simulation.conversation import VERDICT_S
from duplex_bench.simulation.plan import Plan
from duplex_bench.simulation.player import Reply
from duplex_model.engine import INPUT_RATE
from duplex_model.errors import StartupError
from duplex_model.speech.activity import FRAME_SAMPLES, VoiceActivity
from duplex_model.speech.turns import Cue, SilenceTimeout, TurnDetector
from duplex_model.synthetic.script import CYCLE_UNITS, TURN_UNITS

ANSWER_ROOM_S = 3.0  # an utterance that the call outlasts by less had no fair chance of an answer
_LAST_S = 2  # a turn that ends this near the call's end is not measured


@dataclass(frozen=True)
class Exchange:
    """An utterance, in seconds after the run's start, and what came of it."""

    start_s: float
    end_s: float
    response_ms: float | None  # None: it got no answer
    talked_over: bool  # a reply began before it ended


@dataclass(frozen=True)
class Responses:
    answered: int
    unanswered: int
    talked_over: int  # of the unanswered
    time_ms: Spread | None


@dataclass(frozen=True)
class Playback:
    replies: int
    onset_ms: Spread | None  # from sending a turn's first speaking unit to its first audible sample
    underruns: int
    underrun_ms: float
    replies_with_gap: int | None = None
    lead_ms: Spread | None = None  # for which the player held each reply's first audio


@dataclass(frozen=True)
class TurnTaking:
    """What callers who keep time with the script said after the warm-up, and what came of it."""

    questions: int
    backchannels: int
    cuts_attempted: int
    cuts_achieved: int
    cuts_unwanted: int
    transcribed: int | None  # of the questions and interruptions; None: no transcripts were asked for
    transcript_ms: Spread | None  # from the end of the speech


def exchanges(plan: Plan, log: CallLog, utterances: Sequence[Span]) -> list[Exchange]:
    """The measured ones. Those that a refused or failed call did not get to are unanswered."""
    opens_s, units = log.opens_s(plan), log.units_due(plan)
    times = [
        (opens_s + start / INPUT_RATE, opens_s + end / INPUT_RATE)
        for start, end in utterances
        if start < units * INPUT_RATE
    ]
    heard = [(reply.arrived_s, reply.audible_s) for reply in log.player.replies if reply.audible_s is not None]
    found = []
    for (start_s, end_s), (next_s, _) in zip_longest(times, times[1:], fillvalue=(math.inf, math.inf)):
        had_room = next_s < math.inf or end_s + ANSWER_ROOM_S <= opens_s + units
        if end_s <= opens_s + plan.warmup_s or not had_room:
            continue
        waits_s = (audible_s - end_s for arrived_s, audible_s in heard if end_s <= arrived_s and audible_s < next_s)
        response_ms = next((round(1000 * wait_s, 2) for wait_s in waits_s), None)
        talked_over = any(start_s <= arrived_s < end_s for arrived_s, _ in heard)
        found.append(Exchange(round(start_s, 6), round(end_s, 6), response_ms, talked_over))
    return found


def responses(measured: Sequence[Exchange]) -> Responses:
    unanswered = [exchange for exchange in measured if exchange.response_ms is None]
    return Responses(
        answered=len(measured) - len(unanswered),
        unanswered=len(unanswered),
        talked_over=sum(exchange.talked_over for exchange in unanswered),
        time_ms=Spread.of(exchange.response_ms for exchange in measured),
    )


def measured_replies(plan: Plan, log: CallLog) -> list[Reply]:
    """Those that played at some time after the warm-up."""
    return [reply for reply in log.player.replies if reply.ends_s > log.opens_s(plan) + plan.warmup_s]


def playback(plan: Plan, logs: Sequence[CallLog]) -> Playback:
    replies = [(log, reply) for log in logs for reply in measured_replies(plan, log)]
    onsets_ms = (
        1000 * (reply.audible_s - log.units[reply.unit].sent_s)
        for log, reply in replies
        if reply.audible_s is not None and reply.unit is not None and reply.unit >= plan.warmup_s
    )
    gaps_ms = [
        [underrun.gap_ms for underrun in reply.underruns if underrun.at_s >= log.opens_s(plan) + plan.warmup_s]
        for log, reply in replies
    ]
    total_ms = round(math.fsum(chain(*gaps_ms)), 2)
    underruns, with_gap = sum(map(len, gaps_ms)), sum(map(bool, gaps_ms))
    leads_ms = Spread.of(reply.lead_ms for _, reply in replies)
    return Playback(len(replies), Spread.of(onsets_ms), underruns, total_ms, with_gap, leads_ms)


def turn_taking(plan: Plan, logs: Sequence[CallLog]) -> TurnTaking:
    counts, delays_ms = Counter[str](), list[float]()
    for log in logs:
        opens_s, cuts_s = log.opens_s(plan), _cuts_s(plan, log)
        from_s, until_s = opens_s + plan.warmup_s, opens_s + log.units_due(plan) - VERDICT_S
        said = [(each.kind, opens_s + each.start / INPUT_RATE, opens_s + each.end / INPUT_RATE) for each in log.said]
        phrase_ends_s = [end_s for kind, _, end_s in said if kind != "backchannel"]
        for kind, start_s, end_s in said:
            wanted_s = [at_s for at_s in cuts_s if kind == "interruption" and start_s <= at_s <= end_s + VERDICT_S]
            cuts_s = [at_s for at_s in cuts_s if at_s not in wanted_s]
            if from_s <= start_s and end_s <= until_s:
                counts.update({kind: 1, "achieved": int(bool(wanted_s))})
                next_s = min((at_s for at_s in phrase_ends_s if at_s > end_s), default=math.inf)
                arrivals_s = [at_s for at_s in log.transcripts_s if kind != "backchannel" and end_s <= at_s < next_s]
                delays_ms += [1000 * (at_s - end_s) for at_s in arrivals_s[:1]]
        counts["unwanted"] += sum(at_s >= from_s for at_s in cuts_s)
    figures = (counts[name] for name in ("question", "backchannel", "interruption", "achieved", "unwanted"))
    questions, backchannels, attempted, achieved, unwanted = figures
    transcribed = len(delays_ms) if plan.extensions else None
    return TurnTaking(questions, backchannels, attempted, achieved, unwanted, transcribed, Spread.of(delays_ms))


def _cuts_s(plan: Plan, log: CallLog) -> list[float]:
    """A plain call is sent no flush. Its reply was cut if the model stopped speaking before the script's turn ended."""
    if plan.extensions:
        return log.flushes_s
    stops = (unit for before, unit in pairwise(log.units) if before.speaks and not unit.speaks and unit.lag_ms)
    return [unit.sent_s for unit in stops if (plan.script_phase(log.call) + unit.index) % CYCLE_UNITS < TURN_UNITS]


# An echo canceller would change the samples, and barge-in would take some turns for asides.
SETTINGS: dict[str, object] = {"end_of_turn_ms": 600, "barge_in": False, "echo_cancellation": False}


@dataclass(frozen=True)
class Turn:
    call: int
    committed_s: float | None  # when its last message was sent, after the run's start; None if it never was
    client_ms: float | None  # None: not answered
    engine_ms: float | None


@dataclass(frozen=True)
class FirstAudio:
    answered: int
    unanswered: int
    mistimed: int  # answered sooner than the engine says, so the two detectors did not agree
    client_ms: Spread | None
    engine_ms: Spread | None
    turns: list[Turn]


def turn_ends(source: EncodedClip, plan: Plan) -> list[int]:
    """The chunks that end a half-duplex turn. The server does not send that, so its detector is run here too."""
    end_ms = plan.config["end_of_turn_ms"]
    if not isinstance(end_ms, int):
        raise BenchError(f"end_of_turn_ms must be a whole number, not {end_ms!r}.")
    try:
        activity, detector = VoiceActivity.load().stream(), TurnDetector(SilenceTimeout(end_ms))
    except StartupError as error:
        raise BenchError(f"{error.cause} {error.fix}") from error
    frames = np.resize(source.one_pass, (plan.units * INPUT_RATE // FRAME_SAMPLES, FRAME_SAMPLES))
    ends = [count for count, frame in enumerate(frames, 1) if detector.step(activity(frame)) is Cue.END]
    chunks = [(count * FRAME_SAMPLES - 1) // source.chunk_samples for count in ends]
    if not any(_is_measured(chunk, plan) for chunk in chunks):
        raise BenchError(
            f"No turn ends between the warm-up and the run's last {_LAST_S} s. "
            f"Give speech with pauses of over {end_ms} ms, or more --seconds."
        )
    return chunks


def first_audio(plan: Plan, logs: Sequence[CallLog], ends: Sequence[Sequence[int]]) -> FirstAudio:
    """`ends` has the `turn_ends` of each of the plan's files."""
    turns = [turn for log in logs for turn in _turns(plan, log, ends[log.call % len(ends)])]
    times = [(turn.client_ms, turn.engine_ms) for turn in turns if turn.client_ms is not None]
    return FirstAudio(
        answered=len(times),
        unanswered=len(turns) - len(times),
        mistimed=sum(client_ms < (engine_ms or 0) for client_ms, engine_ms in times),
        client_ms=Spread.of(client_ms for client_ms, _ in times),
        engine_ms=Spread.of(engine_ms for _, engine_ms in times),
        turns=turns,
    )


def _turns(plan: Plan, log: CallLog, ends: Sequence[int]) -> Iterator[Turn]:
    """A turn's answer is the first reply whose audio comes after its end, and before the next one's."""
    sent = log.chunks_sent_s
    moments = [sent[chunk] if chunk < len(sent) else math.inf for chunk in ends]
    for chunk, (from_s, until_s) in zip(ends, pairwise([*moments, math.inf]), strict=True):
        if _is_measured(chunk, plan):
            within = (
                each for each in log.reply_starts if each.audio_s is not None and from_s <= each.audio_s < until_s
            )
            answer = next(within, ReplyStart())
            client_ms = None if answer.audio_s is None else round(1000 * (answer.audio_s - from_s), 2)
            yield Turn(log.call, round(from_s, 6) if from_s < math.inf else None, client_ms, answer.after_turn_ms)


def _is_measured(chunk: int, plan: Plan) -> bool:
    return plan.warmup_s < (chunk + 1) * plan.chunk_ms / 1000 <= plan.units - _LAST_S
