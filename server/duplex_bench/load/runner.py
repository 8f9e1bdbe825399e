"""Runs plans on one server and returns their figures: a single run, or a sweep for the most calls."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Thread

from duplex_bench.client.address import Address, ServerStatus
from duplex_bench.client.opus import TRACK_PACKET_MS
from duplex_bench.errors import BenchError
from duplex_bench.load.call_setup import CallOpener, Sources
from duplex_bench.load.chats import ChatLoad
from duplex_bench.load.generator import default_processes, run_load
from duplex_bench.results.overload import judge_overload
from duplex_bench.results.replies import SETTINGS, first_audio, turn_ends
from duplex_bench.results.report import Chats, Run, Sweep, build_run
from duplex_bench.simulation.clips import EncodedClip, Span, camera_frame, read_clip
from duplex_bench.simulation.conversation import Speech, read_speech
from duplex_bench.simulation.plan import Plan
from duplex_server.media.opus import has_opus

MAIN_RUN = "main"
_STEPS = 4
_PRECISION = 0.05


def read_sources(plan: Plan) -> Sources:
    if plan.extensions and not has_opus():
        raise BenchError("Browser callers need PyAV with libopus. Run `pip install av`.")
    if plan.conversation:
        return read_speech(plan.speech)
    clips = [read_clip(Path(file), plan.units, plan.longest_pause_ms) for file in plan.files]
    if plan.camera:
        clips = [replace(clip, frames=clip.frames or (camera_frame(),)) for clip in clips]
    return [EncodedClip(clip, plan.chunk_ms) for clip in clips]


@dataclass(frozen=True)
class Runner:
    address: Address
    server: ServerStatus
    progress: Callable[[str], None]

    def resolve(self, plan: Plan) -> Plan:
        """Fills in what the plan leaves to the server and the machine."""
        plan = replace(plan, processes=min(plan.processes or default_processes(plan), plan.calls))
        if self.server.scripted and not plan.conversation:  # a clip's speech would cut the script's replies
            plan = replace(plan, config={"barge_in": False} | plan.config)
        if plan.start != "fresh":
            if self.server.engine.get("name") != "minicpmo":
                raise BenchError(f"--start {plan.start} is for MiniCPM-o, and the server has another engine.")
            plan = replace(plan, window_tokens=self.server.engine["details"]["window_tokens"])
        if plan.webrtc:
            plan = replace(plan, chunk_ms=TRACK_PACKET_MS, player_buffer_ms=self.server.playback_buffer_ms)
        has_leads = self.server.engine.get("name") == "minicpmo" and not plan.half_duplex
        plan = replace(plan, follows_lead=has_leads and (plan.follows_lead or plan.webrtc))
        if plan.half_duplex:
            if not self.server.engine.get("speech"):
                raise BenchError("--half-duplex times the first audio, and the server has speech off.")
            plan = replace(plan, config=SETTINGS | plan.config)
        return plan

    def __call__(self, label: str, plan: Plan, sources: Sources) -> Run:
        plan = self.resolve(plan)
        clips = () if isinstance(sources, Speech) else sources
        ends = [turn_ends(clip, plan) for clip in clips] if plan.half_duplex else None
        chat_load, threads = ChatLoad(self.address, plan) if plan.chat_tokens else None, list[Thread]()

        def on_start(opened: int, start_s: float) -> None:
            if plan.overload:
                self.progress(f"{plan.calls} callers are arriving. The run takes {plan.units + 1} s.")
            elif opened:
                if chat_load:
                    threads.append(Thread(target=chat_load.run, args=(start_s,), daemon=True))
                    threads[0].start()
                prefix = "" if label == MAIN_RUN else f"{label}: "
                self.progress(f"{prefix}{opened} of {plan.calls} calls are open. The run takes {plan.units + 1} s.")

        opener = CallOpener(self.address, plan, sources, self.server.free_slots)
        logs, readings, cores = run_load(opener, on_start)
        for thread in threads:
            thread.join()
        spoken = None
        if self.server.answers_aloud and not plan.half_duplex:  # in half-duplex, callers cancel each reply
            said = [[Span(each.start, each.end) for each in log.said if each.kind != "backchannel"] for log in logs]
            spoken = [clip.utterances(plan.units) for clip in clips] or said
        run = build_run(label, plan, logs, spoken, readings, cores)
        if plan.overload:
            asked = [each for call in run.calls for each in call.utterances] if self.server.is_cpu_engine else None
            return replace(run, overload=judge_overload(logs, [r.metrics for r in readings], run.misses.share, asked))
        timed = first_audio(plan, logs[: plan.calls], ends) if ends else None
        return replace(run, first_audio=timed, chats=Chats.of(chat_load.requests) if chat_load else None)


def holds(run: Run, limit_ms: float) -> bool:
    """Whether every call ran to its end, and 99% of the units that were due came within the limit."""
    lags = [unit.lag_ms for call in run.calls for unit in call.units]
    in_time = sum(lag_ms is not None and lag_ms <= limit_ms for lag_ms in lags)
    return not run.lost_calls and 100 * in_time >= 99 * run.misses.due


def run_sweep(measure: Callable[[str, Plan], Run], plan: Plan, limit_ms: float) -> tuple[list[Run], Sweep]:
    """Tries up to `plan.calls`. Returns the runs by rising number of calls."""
    runs = {}

    def attempt(calls: int) -> bool:
        runs[calls] = measure(f"{calls} call{'s' * (calls > 1)}", replace(plan, calls=calls))
        return holds(runs[calls], limit_ms)

    found = Sweep(limit_ms, plan.calls, most_calls(attempt, plan.calls))
    return [runs[calls] for calls in sorted(runs)], found


def most_calls(attempt: Callable[[int], bool], ceiling: int) -> int:
    """Climbs to `ceiling` in even steps, which draw a curve. After a failure it halves the gap, down to 5%."""
    held, failed = 0, ceiling + 1
    for calls in sorted({1, *(-(-ceiling * step // _STEPS) for step in range(1, _STEPS + 1))}):
        if not attempt(calls):
            failed = calls
            break
        held = calls
    while failed - held > max(1, _PRECISION * held):
        calls = (held + failed) // 2
        held, failed = (calls, failed) if attempt(calls) else (held, calls)
    return held
