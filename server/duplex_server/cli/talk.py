"""`duplex-server talk`: runs an audio or video file through a call, and saves the transcript and both sides' audio."""

import asyncio
import math
import os
import sys
import wave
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
    Notice,
    ReplyChunk,
    Samples,
    Transcript,
    UnitResult,
)
from duplex_model.errors import BadInputError
from duplex_model.speech.clips import VOICE_CUT, checked_voice, is_cut
from duplex_model.speech.media import read_audio, read_frames
from duplex_server.engine.client import EngineFactory, EngineProcess
from duplex_server.events import Start
from duplex_server.recording.export import clock, printable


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


async def talk(
    factory: EngineFactory, recording: Path, options: CallOptions, *, voice: Path | None, out: str, tail_s: float
) -> None:
    """Raises `BadInputError`, `StartupError` or `EngineFaultError`. The files are checked before the engine loads."""
    samples, frames = read_audio(recording), read_frames(recording)
    options = replace(options, voice=_read_voice(voice)) if voice else options
    transcript_path, wav_path = _output_paths(out, recording, voice)
    seconds = math.ceil(len(samples) / INPUT_RATE + tail_s)

    engine = await EngineProcess.start(factory)
    try:
        conversation = await engine.open(Start(options, video=bool(frames)).options_for(engine.info))
        if engine.info.scripted:
            _print_status("The weights are random and a script decides when to speak, so the replies are noise.")
        sending = asyncio.create_task(send_input(conversation, samples, frames, seconds))
        try:
            player = await _receive_replies(conversation)
        finally:
            sending.cancel()
    finally:
        await engine.close()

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
