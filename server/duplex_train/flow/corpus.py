"""Where the turns come from: texts that the checkpoint reads aloud, or recordings through its speech tokenizer."""

import asyncio
import codecs
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import BadInputError
from duplex_model.minicpmo.files import TOKEN2WAV
from duplex_model.minicpmo.loading.tensor_file import Header, read_tensor_file, write_tensor_file
from duplex_model.minicpmo.model import MiniCPMO
from duplex_model.minicpmo.turns.chat import voice_message
from duplex_model.minicpmo.turns.read_aloud import dictation, passages
from duplex_model.resources import ASSETS
from duplex_model.speech.clips import MAX_VOICE_SECONDS, checked_voice
from duplex_model.speech.media import read_audio
from duplex_train.console import say, with_progress
from duplex_train.flow.settings import Settings
from duplex_train.flow.synthesis import Checkpoint, Turn
from duplex_train.flow.workspace import digest, earlier

BUILT_IN_TEXTS = Path(__file__).with_name("texts.txt")
OTHER_VOICE = ASSETS / "check_question.wav"
MAX_SOURCES = 2000
MAX_TURNS = 10_000
_MAX_TEXT_BYTES = 4 << 20
_MAX_TURN_CODES = 300  # 12 s. By then the caches are long past their first cut, and random weights never stop
_HELD_OUT_EVERY, _MOST_HELD_OUT = 8, 32

Source = str | Samples
Codes = NDArray[np.int64]


class CodesHeader(Header):
    TYPE = "duplex_flow_codes"
    FORMAT = 1


@dataclass(frozen=True)
class Corpus:
    training: list[Turn]
    held_out: list[Turn]  # other texts or recordings, in the same voices
    other_voice: list[Turn]  # those again, in a voice that is not trained on. Empty if that voice is


def read_texts(path: Path) -> list[str]:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_TEXT_BYTES + 1)
        if len(data) > _MAX_TEXT_BYTES:
            raise BadInputError(f"{path} is over {_MAX_TEXT_BYTES >> 20} MiB.")
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise BadInputError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise BadInputError(f"{path} is not text in UTF-8. Save it as that, or pass recordings with --audio.")
    return [passage.strip() for line in text.splitlines() for passage in passages(line) if passage.strip()]


def read_sources(settings: Settings) -> list[Source]:
    """Without repeats, which could be both trained on and held out. Their order does not depend on the input's."""
    given: list[Source] = []
    if settings.texts or not settings.audio:
        given += read_texts(settings.texts or BUILT_IN_TEXTS)
    given += islice(_read_files(settings.audio, settings.out, _read_pieces), MAX_SOURCES + 1)
    sources = {digest(source): source for source in given}
    if len(given) > MAX_SOURCES or len(sources) * settings.takes > MAX_TURNS:
        most = min(MAX_SOURCES, MAX_TURNS // settings.takes)
        raise BadInputError(f"With --takes {settings.takes}, give at most {most} lines or ten-second pieces of audio.")
    if len(sources) < 2:
        raise BadInputError("It takes two different lines or pieces of audio, since one is held out.")
    return [sources[key] for key in sorted(sources)]


def read_voices(paths: Sequence[Path], out: Path) -> list[Samples]:
    voices = list(islice(_read_files(paths, out, _read_voice), MAX_SOURCES))
    if paths and not voices:
        raise BadInputError(f"There is no usable voice clip in {', '.join(map(str, paths))}.")
    return voices


def _read_files(paths: Sequence[Path], out: Path, read: Callable[[Path], list[Samples]]) -> Iterator[Samples]:
    """A file that was named must be usable. One that was found in a folder is skipped, with the reason."""
    own = out.resolve() / "samples", out.resolve() / "work"  # the samples are the held-out turn
    for path in paths:
        if not path.is_dir():
            yield from read(path)
            continue
        for file in sorted(file for file in path.rglob("[!.]*") if file.is_file()):
            if any(map(file.resolve().is_relative_to, own)):
                continue
            try:
                yield from read(file)
            except BadInputError as error:
                say(f"Skipped: {error}")


def _read_voice(path: Path) -> list[Samples]:
    clip = read_audio(path, max_seconds=MAX_VOICE_SECONDS, cut=True)
    try:
        return [checked_voice(clip)]
    except BadInputError as error:
        raise BadInputError(f"{path}: {error}") from None


def _read_pieces(path: Path) -> list[Samples]:
    audio, size, pieces = read_audio(path), MAX_VOICE_SECONDS * INPUT_RATE, []
    for start in range(0, len(audio), size):
        try:
            pieces.append(checked_voice(audio[start : start + size]))
        except BadInputError:
            continue  # silence, or the last fraction of a second
    if not pieces:
        raise BadInputError(f"{path} is silent, or shorter than a second.")
    return pieces


def build_corpus(
    checkpoint: Checkpoint, sources: Sequence[Source], voices: Sequence[Samples], takes: int, folder: Path
) -> Corpus:
    """Each take of a source has the next voice. A held-out source has one take. Codes are kept in `folder`."""
    held = min(_MOST_HELD_OUT, max(1, len(sources) // _HELD_OUT_EVERY))
    plan = [(source, 0) for source in sources[:held]]
    plan += [(source, take) for source in sources[held:] for take in range(takes)]
    wanted = [(source, take, voices[index % len(voices)]) for index, (source, take) in enumerate(plan)]
    if len(voices) > len(plan) - held:
        say(f"Only {len(plan) - held} of the {len(voices)} voices are trained on. Raise --takes to use them all.")
    codes = asyncio.run(_codes(checkpoint, wanted, folder))
    prompts = [checkpoint.files.frontend(voice) for voice in with_progress(voices[: len(plan)], "Reading voices")]
    turns = [
        Turn(prompts[index % len(voices)], found, int(digest(source, take)[:8], 16))
        for index, ((source, take), found) in enumerate(zip(plan, codes, strict=True))
    ]
    held_out, training = ([turn for turn in part if len(turn.codes)] for part in (turns[:held], turns[held:]))
    if not held_out or not training:
        raise BadInputError("The checkpoint gave no speech for these texts. Give others, or recordings with --audio.")
    (clip,) = _read_voice(OTHER_VOICE)
    if any(np.array_equal(clip, voice) for voice in voices):
        return Corpus(training, held_out, [])
    other = checkpoint.files.frontend(clip)
    return Corpus(training, held_out, [Turn(other, turn.codes, turn.seed) for turn in held_out])


async def _codes(checkpoint: Checkpoint, wanted: Sequence[tuple[Source, int, Samples]], folder: Path) -> list[Codes]:
    makers = [*checkpoint.folder.glob("model*.safetensors"), *checkpoint.folder.glob(f"{TOKEN2WAV}/*.onnx")]
    origin = checkpoint.fingerprint, checkpoint.folder.resolve(), [file.stat().st_mtime_ns for file in sorted(makers)]
    paths = [
        folder / f"{digest(*origin, source, *((take, voice) if isinstance(source, str) else ()))}.safetensors"
        for source, take, voice in wanted
    ]
    stored = {path: earlier(path, partial(read_tensor_file, kind=CodesHeader)) for path in dict.fromkeys(paths)}
    codes = {path: found[1]["codes"].numpy().copy() for path, found in stored.items() if found}
    missing = {path: each for path, each in zip(paths, wanted, strict=True) if path not in codes}
    has_text = any(isinstance(source, str) for source, _, _ in missing.values())
    model = MiniCPMO.load(checkpoint.options) if has_text else None
    for path, (source, take, voice) in with_progress(missing.items(), "Making speech codes"):
        if isinstance(source, str):
            assert model
            codes[path] = await _read_aloud(model, source, voice, take)
        else:
            codes[path] = checkpoint.files.frontend(source).codes
        write_tensor_file(path, CodesHeader(), {"codes": torch.from_numpy(codes[path])})
    return [codes[path] for path in paths]


async def _read_aloud(model: MiniCPMO, text: str, voice: Samples, seed: int) -> Codes:
    chat = dictation(model, voice_message(voice, "read_aloud"), text, seed)
    async with aclosing(chat.stream()) as pieces:
        async for _ in pieces:
            if len(chat.speech_codes) >= _MAX_TURN_CODES:
                break
    return np.array(chat.speech_codes[:_MAX_TURN_CODES], np.int64)
