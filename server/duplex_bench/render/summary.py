"""A report's conditions and outcomes as named sentences, for the terminal and the page."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

from duplex_bench.client.address import ServerStatus
from duplex_bench.results.overload import Overload
from duplex_bench.results.replies import FirstAudio, Playback, TurnTaking
from duplex_bench.results.report import LATE_SEND_MS, Chats, Launch, Report, Run, Sweep
from duplex_bench.results.spread import Spread
from duplex_bench.simulation.conversation import NOISE_DBFS

RUN_HEADINGS = "Run", "SPEAK p50", "SPEAK p99", "All p99", "Onset p50", "Misses", "Calls lost", "Speaking"
_MAX_LISTED = 8
_STARTS = {"fresh": "", "midcall": "in mid-call", "full": "with full contexts"}

Facts = Iterator[tuple[str, str]]
"""Rows of a heading and a sentence."""


def finding(sweep: Sweep) -> str:
    limit = f"{sweep.limit_ms:g} ms of lag at p99"
    if not sweep.most_calls:
        return f"Not even one call stays within {limit}."
    end = ", and no more were tried" if sweep.most_calls == sweep.ceiling else ""
    return f"{_count(sweep.most_calls, 'call')} stay{'s' * (sweep.most_calls == 1)} within {limit}{end}."


def server_conditions(server: ServerStatus, launch: Launch | None) -> Facts:
    engine = server.engine
    traits = [str(engine.get("name")), f"room for {_count(engine.get('max_calls', 0), 'call')}"]
    traits.append("speech on" if engine.get("speech") else "speech off")
    if server.scripted:
        traits.append("random weights, scripted schedule")
    yield "Engine", ", ".join(traits)
    yield from pairs("Details", engine.get("details") or {})
    if launch:
        gpu = f", peak GPU memory {launch.peak_gpu_bytes / 2**30:.2f} GiB" if launch.peak_gpu_bytes else ""
        yield "Server", f"ready in {launch.ready_s:.1f} s, peak RSS {launch.peak_rss_bytes / 1e9:.2f} GB{gpu}"


def conditions(report: Report) -> Facts:
    plan = report.runs[0].plan
    yield from server_conditions(report.server, report.launch)
    timing = f"{plan.seconds} s after {plan.warmup_s} s of warm-up, {plan.chunk_ms} ms chunks"
    calls = f"{'up to ' * bool(report.sweep)}{_count(report.runs[-1].plan.calls, 'call')}"
    manner = [_STARTS[plan.start], "in half-duplex" * plan.half_duplex, "each in its own voice" * plan.own_voices]
    manner += ["as browsers, with every extension" * plan.extensions, "offered as an overload" * plan.overload]
    manner.append("over WebRTC" * plan.webrtc)
    yield "Load", ", ".join([f"{calls} for {timing}", *filter(None, manner), f"seed {plan.seed}"])
    pauses = [] if plan.longest_pause_ms is None else [f"pauses cut to {plan.longest_pause_ms} ms"]
    speech = [f"{plan.speech or 'the shipped speech'} over room noise at {NOISE_DBFS} dBFS"] * plan.conversation
    files, camera = [Path(file).name for file in plan.files], ["a 640x480 camera"] * plan.camera
    yield "Input", ", ".join([*files, *speech, *pauses, *camera])
    if plan.prompt is not None:
        yield "Prompt", plan.prompt
    yield from pairs("Config", plan.config)


def outcome(run: Run) -> Facts:
    misses, generator = run.misses, run.generator
    if response := run.response:
        spoken = _count(response.answered + response.unanswered, "utterance")
        early = f" ({response.talked_over} talked over)" if response.talked_over else ""
        yield "Answers", f"{response.answered} of {spoken} answered, {response.unanswered} not{early}"
    if run.first_audio:
        yield "Turns", turn_figures(run.first_audio)
    if (playback := run.playback).replies:
        gaps = f"{_count(playback.underruns, 'underrun')}, {playback.underrun_ms:.0f} ms in all"
        replies = "1 reply" if playback.replies == 1 else f"{playback.replies} replies"
        jitter = f" and up to {run.plan.jitter_ms} ms of jitter" if run.plan.jitter_ms else ""
        lead = run.plan.follows_lead and playback.lead_ms
        buffer = (
            f"the server's lead, {lead.p50:.0f} ms at p50" if lead else f"a buffer of {run.plan.player_buffer_ms} ms"
        )
        yield "Player", f"{gaps}, in {replies} with {buffer}{jitter}"
        if playback.replies_with_gap is not None:
            yield "Gaps", gap_figures(playback)
    if turns := run.turn_taking:
        yield "Cuts", f"{cut_figures(turns)}; {_count(turns.backchannels, 'backchannel')}"
        if turns.transcribed is not None:
            yield "Transcripts", f"{transcript_figures(turns)}; {_typical_and_worst(turns.transcript_ms)} after speech"
    causes = f"{misses.late} late, {misses.unanswered} never answered"
    yield "Misses", f"{misses.total} of {_count(misses.due, 'unit')} ({misses.share:.2%}): {causes}"
    yield "Calls", ", ".join(f"{count} {outcome}" for outcome, count in run.outcomes.items())
    yield from listed("", Counter(f"{call.outcome}: {call.reason}" for call in run.calls if call.reason))
    if run.speaking_share is not None:
        yield "Speaking", f"{run.speaking_share:.1%} of answered units, {run.speech_s:.1f} s of speech"
    if context := run.context_tokens:
        evictions = f"; {_count(run.evictions, 'eviction')}" if run.evictions else ""
        yield "Context", f"{context.min:.0f} to {context.max:.0f} tokens, median {context.p50:.0f}{evictions}"
    if extras := run.extensions:
        counts = f"{extras.ducks} ducks, {extras.unducks} unducks, {extras.flushes} flushes, {extras.resumes} resumes"
        echoes = f"{_count(extras.echo_calls, 'call')} with an echo"
        yield "Extensions", f"{counts}, {extras.transcripts} transcripts; {echoes}"
    if wire := run.wire:
        rates = (f"{rate:,.0f} B/s ({rate / 125:.0f} kbit/s)" for rate in (wire.up_bytes_per_s, wire.down_bytes_per_s))
        yield "Wire", "{} up and {} down, for each call".format(*rates)
    if visits := run.visits:
        trouble = f"{visits.failed} refused or failed, {_count(visits.late_units, 'late unit')}"
        yield "Visits", f"{visits.count}, {visits.new_voices} of them in a new voice: {trouble}"
        for kind, spread in {"the default voice": visits.open_ms, "a new voice": visits.new_voice_open_ms}.items():
            if spread:
                yield "", f"opening in {kind} took {spread.p50:.0f} ms at p50 and {spread.max:.0f} ms at most"
    if run.chats:
        yield "Chats", chat_figures(run.chats)
        yield from listed("", Counter(f"failed: {chat.failure}" for chat in run.chats.requests if chat.failure))
    if loops := [f"{name} {lag.p50:.1f} ms (max {lag.max:.1f})" for name, lag in run.loop_lag_ms.items() if lag]:
        yield "Loop lag", f"a typical second's worst: {', '.join(loops)}"
    if uses := [f"{name} {use.mean:.2f} ({use.worst_second:.2f})" for name, use in run.cpu_cores.items()]:
        yield "CPU", f"mean cores (worst second): {', '.join(uses)}"
    if run.front_end_ms is not None:
        yield "", front_end_figures(run.front_end_ms)
    if delay := generator.send_delay_ms:
        late = f"{generator.late_sends} of {delay.count} sends over {LATE_SEND_MS:g} ms late"
        yield "Generator", f"{late} (p99 {delay.p99:.1f} ms, max {delay.max:.1f} ms)"
        if generator.cpu_cores is not None:
            yield "", f"it used {generator.cpu_cores:.2f} cores"
        if generator.longest_write_ms > LATE_SEND_MS:
            yield "", f"the longest write to a socket took {generator.longest_write_ms:.0f} ms"
    yield from listed("Warnings", run.warnings)
    if overload := run.overload:
        yield "Overload", overload_figures(overload)
        yield "", f"NOT MET: {'; '.join(overload.faults)}" if overload.faults else "met"


def front_end_figures(front_end_ms: float) -> str:
    return f"the front ends took {front_end_ms:.1f} ms a second for each call"


def gap_figures(playback: Playback) -> str:
    share = (playback.replies_with_gap or 0) / max(1, playback.replies)
    return f"{playback.replies_with_gap} of {playback.replies} replies had a gap ({share:.1%})"


def cut_figures(turns: TurnTaking) -> str:
    return f"{turns.cuts_achieved} of {turns.cuts_attempted} interruptions cut, {turns.cuts_unwanted} unwanted cuts"


def transcript_figures(turns: TurnTaking) -> str:
    return f"{turns.transcribed} of {turns.questions + turns.cuts_attempted} questions and interruptions transcribed"


def overload_figures(overload: Overload) -> str:
    callers = f"{overload.admitted} admitted, {overload.queued} queued and {overload.refused} refused at the end"
    attempts = f"{overload.ever_queued} waited in the queue, {_count(overload.refusals, 'refusal')}"
    replies = [] if overload.reply_p90_ms is None else [f"reply latency p90 {overload.reply_p90_ms:.0f} ms"]
    metrics = ", ".join(f"{name.removeprefix('duplex_')} {value:g}" for name, value in overload.metrics.items())
    return "; ".join([callers, attempts, *replies, f"peaks and increases in /metrics: {metrics}"])


def turn_figures(timed: FirstAudio) -> str:
    answered = f"{timed.answered} of {_count(len(timed.turns), 'turn')} answered"
    doubts = f", {timed.mistimed} mistimed" if timed.mistimed else ""
    times = f"{_typical_and_worst(timed.client_ms)} at the client, {_typical_and_worst(timed.engine_ms)} in the engine"
    return f"{answered}{doubts}; first audio {times}" if timed.answered else answered


def chat_figures(chats: Chats) -> str:
    counts = f"{_count(chats.completed, 'chat')} completed, {chats.failed} failed"
    if not (tokens := chats.prompt_tokens):
        return counts
    sizes = f"{tokens.min:.0f}" + (f" to {tokens.max:.0f}" if tokens.max > tokens.min else "")
    return f"{counts}; {sizes} prompt tokens; first token {_typical_and_worst(chats.first_token_ms)}"


def _typical_and_worst(spread: Spread | None) -> str:
    return f"p50 {spread.p50:.1f} ms (worst {spread.max:.1f})" if spread else "unknown"


def pairs(heading: str, values: Mapping[str, object]) -> Facts:
    if values:
        yield heading, ", ".join(f"{name}={value}" for name, value in values.items())


def listed(heading: str, counts: Mapping[str, int]) -> Facts:
    texts = Counter(counts)
    for row, (text, count) in enumerate(texts.most_common(_MAX_LISTED)):
        yield "" if row else heading, f"{count} x {text}"
    if len(texts) > _MAX_LISTED:
        yield "", f"and {len(texts) - _MAX_LISTED} more, which --json keeps"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def run_row(run: Run) -> list[str]:
    """The cells under `RUN_HEADINGS`."""
    times = run.speak.lag_ms, run.speak.lag_ms, run.all.lag_ms, run.playback.onset_ms
    ranks = "p50", "p99", "p99", "p50"
    cells = (f"{getattr(spread, rank):.0f}" if spread else "-" for spread, rank in zip(times, ranks, strict=True))
    return [run.label, *cells, f"{run.misses.share:.1%}", str(run.lost_calls), f"{run.speaking_share or 0:.0%}"]
