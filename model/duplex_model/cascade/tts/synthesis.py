"""Speech synthesis, by a Piper voice. piper-tts is under the GPL, and no other module touches it."""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from duplex_model import hub
from duplex_model.cascade.tts.clauses import Clause
from duplex_model.cascade.tts.normalisation import spoken_form
from duplex_model.cascade.tts.scripts import readable
from duplex_model.cascade.tts.spelling import spelled
from duplex_model.engine import OUTPUT_RATE, SPEECH_FAILED, Notice, Samples
from duplex_model.errors import StartupError

if TYPE_CHECKING:
    from piper import PiperVoice

VOICES = "rhasspy/piper-voices"

_NAME = re.compile(r"(?P<locale>(?P<language>[a-z]{2,3})_[A-Z]{2})-(?P<speaker>\w+)-(?P<quality>\w+)")
_FIX = f"Give a voice of {VOICES} such as en_US-ljspeech-medium, or the path of an .onnx file beside its .onnx.json."

MAX_PHONEMES = 240
"""In one run of the voice, whose time and memory grow with them. A clause of 30 words has about 180."""

_PART_PHONEMES = 96  # in each part of a longer sentence
_WORD_PHONEMES = 120  # espeak-ng cuts a word off from about 150
_MAX_LETTERS = 480  # and a clause after 300 words, even if they are silent
_LONG_WORD = re.compile(r"\w{16,}")
_GAPS = re.compile(r"[.,;:!?] |[。，、；]"), re.compile(" ")  # noqa: RUF001
_UNREADABLE = "The voice cannot read {} script, so those words are only in the reply's text."

_PAUSES_MS = {".!?…。！？؟।": 320, ";:；：—–": 220, ",，、،": 140}  # noqa: RUF001
_LEVEL = 0.07  # RMS, about -23 dB: the loudest peaks of speech then come near full scale
_KNEE = 0.8
_FRAME_SAMPLES = OUTPUT_RATE // 200
_LEAD_FRAMES = 3
_TAIL_FRAMES = 6
_ONSET_DB = -36  # against the loudest frame
_END_DB = -45  # lower, since a last consonant can be faint


class SpokenPiece(NamedTuple):
    text: str  # the pieces' texts join to their clause
    audio: Samples  # at `OUTPUT_RATE`
    notice: Notice | None = None
    last: bool = True


class Synthesiser:
    """Holds no state between clauses, so all calls share one, from any thread."""

    def __init__(self, voice: "PiperVoice", language: str) -> None:
        self._voice = voice
        self.language = language  # a code without its region, such as "en"
        # Voices differ in level, so each has one gain for all its clauses. Every language can read digits, and saying
        # them also loads the phonemiser, which for some languages is a package that may be missing.
        self._gain = 1.0
        count = self.speak("1 2 3 4 5")
        if count.any():
            self._gain = _LEVEL / float(count.std())

    @classmethod
    def load(cls, voice: str, threads: int) -> "Synthesiser":
        path = _voice_file(voice)
        from piper import PiperConfig, PiperVoice

        from duplex_model.cascade.tts.session import VoiceSession

        try:
            config = json.loads(Path(f"{path}.json").read_bytes())
            session = VoiceSession(path, threads)
            code = config.get("language", {}).get("code") or config["espeak"]["voice"]
            # Piper's noise has no seed. Without it the same text gives the same audio, and no less clearly.
            config["inference"] = config.get("inference", {}) | {"noise_scale": 0, "noise_w": 0}
            piper = PiperVoice(session, PiperConfig.from_dict(config), download_dir=hub.cache_folder())
            return cls(piper, re.split("[-_]", code)[0].lower())
        except Exception as error:  # ONNX Runtime's errors have no common base
            if voice.endswith(".onnx") or isinstance(error, ImportError):
                raise StartupError(f"Could not load the voice {voice}: {error!r}.", _FIX) from None
            raise hub.damaged(VOICES, path.parent, error) from None

    def speak(self, text: str) -> Samples:
        """The audio of all the `pieces` of one clause. Empty if there is nothing to say. Blocks."""
        return np.concatenate([piece.audio for piece in self.pieces(text)])

    def pieces(self, text: str) -> Iterator[SpokenPiece]:
        """One clause, with the pause that follows it. Each step blocks for one run of at most `MAX_PHONEMES`."""
        legible, scripts = readable(text, self.language)
        words = spoken_form(legible, self.language, text.before if isinstance(text, Clause) else "")
        sentences = self._phonemised(_LONG_WORD.sub(lambda word: self._divided(word[0]), words), MAX_PHONEMES)
        notice = Notice("unreadable_text", _UNREADABLE.format(" or ".join(scripts))) if scripts else None
        if not sentences:
            yield SpokenPiece(text, np.zeros(0, np.float32), notice, last=True)
        total, done = sum(len(phonemes) for phonemes, _ in sentences), 0
        for phonemes, pause_ms in sentences:
            start, done = done, done + len(phonemes)
            audio = self._sentence(phonemes)
            problem = notice if audio is not None else SPEECH_FAILED
            audio = np.zeros(0, np.float32) if audio is None else np.pad(audio, (0, pause_ms * OUTPUT_RATE // 1000))
            share = text[len(text) * start // total : len(text) * done // total]
            yield SpokenPiece(share, audio, problem, last=done == total)

    def _phonemised(self, words: str, most: int) -> list[tuple[list[str], int]]:
        """Each sentence's phonemes and pause. It divides the words, since espeak-ng drops the end of a long clause."""
        if len(words) <= _MAX_LETTERS:
            sentences = [phonemes for phonemes in self._voice.phonemize(words) if any(map(str.isalpha, phonemes))]
            if len(words) == 1 or all(len(phonemes) <= most for phonemes in sentences):
                return [(each, _pause_ms(words if each is sentences[-1] else ".")) for each in sentences]
        return [sentence for half in _halves(words) for sentence in self._phonemised(half, _PART_PHONEMES)]

    def _divided(self, word: str) -> str:
        """espeak-ng also drops the end of a long word, and of a long number."""
        if len(word) < 2 or sum(map(len, self._voice.phonemize(word))) <= _WORD_PHONEMES:
            return word
        return spelled(word) if word.isdecimal() else " ".join(map(self._divided, _halves(word)))

    def _sentence(self, phonemes: list[str]) -> Samples | None:
        """None if the voice's samples are not finite."""
        import soxr

        if not _pause_ms("".join(phonemes)):
            phonemes = [*phonemes, ","]  # without punctuation, a voice cuts off its last phoneme
        raw = self._voice.phoneme_ids_to_audio(self._voice.phonemes_to_ids(phonemes))
        samples = soxr.resample(np.asarray(raw, np.float32).ravel(), self._voice.config.sample_rate, OUTPUT_RATE)
        return trimmed(_limited(samples * self._gain)) if np.isfinite(samples).all() else None


def _halves(words: str) -> tuple[str, str]:
    """Cuts near the middle: after a mark if there is one, or else between words."""
    middle = len(words) // 2
    for gap in _GAPS:
        if cuts := [match.end() for match in gap.finditer(words, middle // 2, middle + middle // 2)]:
            middle = min(cuts, key=lambda cut: abs(2 * cut - len(words)))
            break
    return words[:middle], words[middle:]


def _limited(samples: Samples) -> Samples:
    """Softly limits the rare peak that would clip."""
    within = samples.clip(-_KNEE, _KNEE)
    rounded: Samples = within + (1 - _KNEE) * np.tanh((samples - within) / (1 - _KNEE))
    return rounded


def trimmed(samples: Samples) -> Samples:
    """`samples` without the silence around them, faded so that they start and end at zero."""
    frames = np.pad(samples, (0, -len(samples) % _FRAME_SAMPLES)).reshape(-1, _FRAME_SAMPLES)
    levels = frames.std(axis=1)
    if not levels.any():
        return samples[:0]
    first = np.flatnonzero(levels > levels.max() * 10 ** (_ONSET_DB / 20))[0]
    last = np.flatnonzero(levels > levels.max() * 10 ** (_END_DB / 20))[-1]
    kept: Samples = frames[max(first - _LEAD_FRAMES, 0) : last + 1 + _TAIL_FRAMES].flatten()
    fade = np.linspace(0, 1, _FRAME_SAMPLES, dtype=np.float32)
    kept[:_FRAME_SAMPLES] *= fade
    kept[-_FRAME_SAMPLES:] *= fade[::-1]
    return kept


def _pause_ms(text: str) -> int:
    last = text.rstrip(" \"'”’»」』)")[-1:]  # noqa: RUF001
    return next((pause for marks, pause in _PAUSES_MS.items() if last and last in marks), 0)


def _voice_file(voice: str) -> Path:
    if voice.endswith(".onnx"):
        path = Path(voice).expanduser()
        for file in (path, Path(f"{path}.json")):
            if not file.is_file():
                raise StartupError(f"There is no file {file}.", _FIX)
        return path
    if not (name := _NAME.fullmatch(voice)):
        raise StartupError(f"{voice!r} is not the name of a Piper voice.", _FIX)
    model = "{language}/{locale}/{speaker}/{quality}/".format_map(name.groupdict()) + f"{voice}.onnx"
    files = [model, f"{model}.json"]

    def keep(source: Path, target: Path) -> None:
        for file in files:
            if not (source / file).is_file():
                raise StartupError(f"{VOICES} has no voice {voice}.", _FIX)
            shutil.copyfile(source / file, target / Path(file).name)

    return hub.converted(VOICES, files, voice, keep) / f"{voice}.onnx"
