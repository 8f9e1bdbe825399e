"""Runs on one server, from plans to figures."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from duplex_bench.client.address import Address, ServerStatus
from duplex_bench.errors import BenchError
from duplex_bench.load.call_setup import CallOpener, Sources
from duplex_bench.load.chats import Chatter
from duplex_bench.load.generator import run_load
from duplex_bench.load.workers import default_processes
from duplex_bench.results.first_audio import SETTINGS, first_audio, turn_ends
from duplex_bench.results.report import Run, build_run
from duplex_bench.simulation.clips import EncodedClip, camera_frame, read_clip
from duplex_bench.simulation.conversation import Speech, read_speech
from duplex_bench.simulation.plan import Plan
from duplex_bench.simulation.utterances import Span
from duplex_server.media.codecs import has_opus

MAIN_RUN = "main"


def read_sources(plan: Plan) -> Sources:
    if plan.extensions and not has_opus():
        raise BenchError("Browser callers need PyAV for Opus. Run `pip install av`.")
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

    def completed(self, plan: Plan) -> Plan:
        """Fills in what the plan leaves to the server and the machine."""
        plan = replace(plan, processes=min(plan.processes or default_processes(plan), plan.calls))
        if self.server.scripted and not plan.conversation:  # a clip's speech would cut the script's replies
            plan = replace(plan, config={"barge_in": False} | plan.config)
        if plan.start != "fresh":
            if self.server.engine.get("name") != "minicpmo":
                raise BenchError(f"--start {plan.start} is for MiniCPM-o, and the server has another engine.")
            plan = replace(plan, window_tokens=self.server.engine["details"]["window_tokens"])
        if plan.half_duplex:
            if not self.server.engine.get("speech"):
                raise BenchError("--half-duplex times the first audio, and the server has speech off.")
            plan = replace(plan, config=SETTINGS | plan.config)
        return plan

    def __call__(self, label: str, plan: Plan, sources: Sources) -> Run:
        plan = self.completed(plan)
        clips = () if isinstance(sources, Speech) else sources
        ends = [turn_ends(clip, plan) for clip in clips] if plan.half_duplex else None
        chatter = Chatter.sized(self.address, plan) if plan.chat_tokens else None

        def on_start(opened: int, start_s: float) -> None:
            if plan.overload:
                self.progress(f"{plan.calls} callers are arriving. The run takes {plan.units + 1} s.")
            elif opened:
                if chatter:
                    chatter.start(start_s)
                prefix = "" if label == MAIN_RUN else f"{label}: "
                self.progress(f"{prefix}{opened} of {plan.calls} calls are open. The run takes {plan.units + 1} s.")

        opener = CallOpener(self.address, plan, sources, self.server.free_slots)
        logs, readings, cores = run_load(opener, on_start)
        spoken = None
        if self.server.answers_aloud and not plan.half_duplex:  # in half-duplex, callers cancel each reply
            spoken = [clip.utterances(plan.units) for clip in clips] or [
                [Span(each.start, each.end) for each in log.said if each.kind != "backchannel"] for log in logs
            ]
        run = build_run(label, plan, logs, spoken, readings, cores, judge_replies=self.server.is_cpu_engine)
        timed = first_audio(plan, logs[: plan.calls], ends) if ends else None
        return replace(run, first_audio=timed, chats=chatter.finish() if chatter else None)
