"""Runs on one server, from plans to figures."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from duplex_bench.address import Address, ServerStatus
from duplex_bench.chats import Chatter
from duplex_bench.clips import camera_frame, read_clip
from duplex_bench.errors import BenchError
from duplex_bench.first_audio import SETTINGS, first_audio, turn_ends
from duplex_bench.load import default_processes, run_load
from duplex_bench.plan import Plan
from duplex_bench.polite import PoliteTape
from duplex_bench.report import Run, build_run
from duplex_bench.tape import Tape
from duplex_server.media.codecs import has_opus

MAIN_RUN = "main"


def read_tapes(plan: Plan) -> list[Tape]:
    if plan.extensions:
        if not has_opus():
            raise BenchError("--extensions needs PyAV for Opus. Run `pip install av`.")
        return [PoliteTape()]
    clips = [read_clip(Path(file), plan.units, plan.longest_pause_ms) for file in plan.files]
    if plan.camera:
        clips = [replace(clip, frames=clip.frames or (camera_frame(),)) for clip in clips]
    return [Tape(clip, plan.chunk_ms) for clip in clips]


@dataclass(frozen=True)
class Runner:
    address: Address
    server: ServerStatus
    tell: Callable[[str], None]

    def completed(self, plan: Plan) -> Plan:
        """Fills in what the plan leaves to the server and the machine."""
        plan = replace(plan, processes=min(plan.processes or default_processes(plan), plan.calls))
        if self.server.scripted and not plan.extensions:  # a clip's speech would cut the script's replies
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

    def __call__(self, label: str, plan: Plan, tapes: list[Tape]) -> Run:
        plan = self.completed(plan)
        ends = [turn_ends(tape, plan) for tape in tapes] if plan.half_duplex else None
        chatter = Chatter.sized(self.address, plan) if plan.chat_tokens else None

        def on_start(opened: int, start_s: float) -> None:
            if opened:
                if chatter:
                    chatter.start(start_s)
                prefix = "" if label == MAIN_RUN else f"{label}: "
                self.tell(f"{prefix}{opened} of {plan.calls} calls are open. The run takes {plan.units + 1} s.")

        ledgers, readings = run_load(self.address, plan, tapes, on_start)
        # With the extensions callers keep the script's time, and in half-duplex they stop each reply.
        answered = self.server.answers_aloud and not (plan.extensions or plan.half_duplex)
        spoken = [tape.utterances(plan.units) for tape in tapes] if answered else None
        run = build_run(label, plan, ledgers, spoken, readings)
        timed = first_audio(plan, ledgers[: plan.calls], ends) if ends else None
        return replace(run, first_audio=timed, chats=chatter.finish() if chatter else None)
