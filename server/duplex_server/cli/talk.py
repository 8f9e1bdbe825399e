"""`duplex-server talk`: runs an audio or video file through a call, and saves the transcript and both sides' audio."""

import asyncio
import math
import os
import sys
import wave
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from duplex_model.engine import (
    INPUT_RATE,
    OUTPUT_RATE,
    Audio,
    CallOptions,
    Conversation,
    EndOfInput,
    Frames,
    Input,
    Notice,
    Output,
    ReplyChunk,
    Samples,
    Transcript,
    UnitResult,
    Words,
)
from duplex_model.errors import BadInputError
from duplex_model.speech.clips import VOICE_CUT, checked_voice, is_cut
from duplex_model.speech.end_of_turn import CandidateEnd
from duplex_model.speech.media import read_audio, read_frames
from duplex_server.coordinator import turn_models
from duplex_server.engine.client import EngineFactory, EngineProcess
from duplex_server.events import Start
from duplex_server.recording.export import clock, printable
from duplex_server.turn_taking.audio_input import AudioModels
from duplex_server.turn_taking.controller import AwaitVerdict, TurnController, TurnSettings, without_turn_settings
from duplex_server.turn_taking.verdicts import Verdicts


@dataclass
class _Reply:
    start_s: float
    text: str = ""

    def __str__(self) -> str:
        return f"[{clock(self.start_s)}] {printable(self.text)}"


@dataclass
class _Player:
    """Places each reply chunk on the file's timeline, after the input that it answers and after earlier speech."""

    replies: list[_Reply] = field(default_factory=list)
    speech: list[tuple[int, Samples]] = field(default_factory=list)  # each with its first sample's position
    busy_until_samples: int = 0
    replying: bool = False

    def play(self, chunk: ReplyChunk) -> None:
        if not chunk.interrupted:
            start = max(round(chunk.heard_s * OUTPUT_RATE), self.busy_until_samples)
            if not self.replying:
                self.replies.append(_Reply(start / OUTPUT_RATE))
            self.replies[-1].text += chunk.text
            if chunk.audio is not None:
                self.speech.append((start, chunk.audio))
                self.busy_until_samples = start + len(chunk.audio)
        self.replying = not chunk.last


class _Turns:
    """A conversation whose turns end as those of a live call do. Nothing interrupts its replies."""

    def __init__(self, conversation: Conversation, turns: TurnController, verdicts: Verdicts) -> None:
        self.prompt_usage = conversation.prompt_usage
        self._conversation, self._turns, self._verdicts = conversation, turns, verdicts

    async def send(self, item: Input) -> None:
        for action in self._turns.on_request(item):
            if isinstance(action, CandidateEnd):
                for question in self._verdicts.ask(action):
                    await self._conversation.send(question)
            elif isinstance(action, AwaitVerdict):
                await self._verdicts.wait(action.seconds)
            elif isinstance(action, Input):
                await self._conversation.send(action)

    async def outputs(self) -> AsyncIterator[Output]:
        async for output in self._conversation.outputs():
            if isinstance(output, Words):
                self._verdicts.on_words(output)
            yield output

    async def close(self) -> None:
        await self._conversation.close()


async def _open(engine: EngineProcess, start: Start, turn_model: str | None, stack: AsyncExitStack) -> Conversation:
    info, settings = engine.info, TurnSettings.parse({**start.options.settings, "barge_in": False})
    conversation = await engine.open(without_turn_settings(start.options_for(info)))
    if not (info.turn_based or start.options.half_duplex):
        return conversation
    pool = await stack.enter_async_context(turn_models.open_pool(turn_model, 1))
    models, clock = AudioModels.load(), asyncio.get_running_loop().time
    turns = TurnController(start, settings, info, models, clock, has_recogniser=False, has_turn_model=bool(pool.name))
    verdicts = Verdicts(pool.probability, engine_has_words=info.transcripts)
    stack.callback(asyncio.create_task(verdicts.run()).cancel)
    return _Turns(conversation, turns, verdicts)


async def talk(
    factory: EngineFactory,
    recording: Path,
    options: CallOptions,
    *,
    voice: Path | None,
    out: str,
    tail_s: float,
    turn_model: str | None,
) -> None:
    """Raises `BadInputError`, `StartupError` or `EngineFaultError`. The files are checked before the engine loads."""
    samples, frames = read_audio(recording), read_frames(recording)
    options = replace(options, voice=_read_voice(voice)) if voice else options
    transcript_path, wav_path = _output_paths(out, recording, voice)
    seconds = math.ceil(len(samples) / INPUT_RATE + tail_s)

    async with AsyncExitStack() as stack:
        engine = await EngineProcess.start(factory)
        stack.push_async_callback(engine.close)
        conversation = await _open(engine, Start(options, video=bool(frames)), turn_model, stack)
        if engine.info.scripted:
            _print_status("The weights are random and a script decides when to speak, so the replies are noise.")
        stack.callback(asyncio.create_task(send_input(conversation, samples, frames, seconds)).cancel)
        player = await _receive_replies(conversation)

    try:
        transcript_path.write_text("".join(f"{reply}\n" for reply in player.replies), encoding="utf-8")
        _write_stereo(wav_path, read_audio(recording, OUTPUT_RATE), player, seconds)
    except OSError as error:
        raise BadInputError(f"Cannot write the results: {error}. Choose another place with --out.") from error
    if not player.replies:
        _print_status("The assistant said nothing. A longer --tail gives it more time.")
    _print_status(f"Wrote {transcript_path} and {wav_path}")


def _read_voice(path: Path) -> Samples:
    whole = read_audio(path)
    clip = checked_voice(whole)
    if is_cut(whole):
        _print_status(f"Warning: {VOICE_CUT.message}")
    return clip


async def send_input(conversation: Conversation, samples: Samples, frames: list[bytes], seconds: int) -> None:
    """Sends the audio a second at a time, each with its frame, and then silence up to `seconds`."""
    for second in range(seconds):
        if second < len(frames):
            await conversation.send(Frames((frames[second],)))
        unit = samples[second * INPUT_RATE : (second + 1) * INPUT_RATE]
        await conversation.send(Audio(np.pad(unit, (0, INPUT_RATE - len(unit)))))
    await conversation.send(EndOfInput())


async def _receive_replies(conversation: Conversation) -> _Player:
    player = _Player()
    async for output in conversation.outputs():
        if isinstance(output, Notice):
            _print_status(f"Warning: {output.message}")
        elif isinstance(output, Transcript):
            _print_status(f"Heard: {output.text}")
        elif isinstance(chunk := output.chunk if isinstance(output, UnitResult) else output, ReplyChunk):
            player.play(chunk)
            if chunk.last:
                print(player.replies[-1], flush=True)
    if player.replying:
        print(player.replies[-1], flush=True)
        _print_status("The last reply was cut off. A longer --tail lets it finish.")
    return player


def _output_paths(out: str, recording: Path, voice: Path | None) -> tuple[Path, Path]:
    prefix = Path(out)
    if out.endswith(os.sep) or prefix.is_dir():
        prefix /= f"{recording.stem}-call"
    paths = Path(f"{prefix}.txt"), Path(f"{prefix}.wav")
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInputError(f"Cannot make the folder for --out: {error}.") from error
    if not os.access(prefix.parent, os.W_OK):
        raise BadInputError(f"Cannot write in {prefix.parent}. Choose another place with --out.")
    for path in paths:
        if path.exists() and any(path.samefile(source) for source in (recording, voice) if source):
            raise BadInputError(f"The results would overwrite {path}. Choose another place with --out.")
    return paths


def _write_stereo(path: Path, caller: Samples, player: _Player, seconds: int) -> None:
    length = max(seconds * OUTPUT_RATE, len(caller), player.busy_until_samples)
    stereo = np.zeros((length, 2), "<i2")
    for channel, clips in enumerate([[(0, caller)], player.speech]):
        for start, samples in clips:
            stereo[start : start + len(samples), channel] = np.round(samples * 32767)
    with path.open("wb") as file, wave.open(file, "wb") as wav:
        wav.setparams((2, 2, OUTPUT_RATE, 0, "NONE", ""))
        wav.writeframes(stereo.tobytes())


def _print_status(message: str) -> None:
    print(message, file=sys.stderr)
