"""Reads the server's recogniser for the engine to run. Any that it cannot run stays on the CPU."""

import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from duplex_model.engine import WhisperInfo
from duplex_model.errors import StartupError
from duplex_model.minicpmo.runtime.whisper import WhisperStage, whisper_bytes
from duplex_model.speech import whisper_files
from duplex_model.speech.whisper_files import Array, WhisperVocabulary

logger = logging.getLogger(__name__)

_LARGEST_FILE_BYTES = 300 << 20  # whisper-small; a larger one would take the memory of many calls
_POSITIONS = {"encoder": 1500, "decoder": 448}


@dataclass(frozen=True)
class WhisperFiles:
    info: WhisperInfo
    variables: dict[str, Array]
    vocabulary: WhisperVocabulary
    device: torch.device

    @classmethod
    def open(cls, model: str | None, device: torch.device) -> "WhisperFiles | None":
        """Without `model`, the weights are random."""
        try:
            if model:
                return cls.read(whisper_files.converted(model), Path(model).name, device)
            from duplex_model.synthetic import recogniser

            with TemporaryDirectory() as folder:
                return cls.read(recogniser.write_random(Path(folder)), recogniser.NAME, device)
        except (StartupError, OSError, ValueError, LookupError) as error:  # the CPU's pool reports what is fatal
            logger.warning("The recogniser does not run on the GPU. %s", error)
            return None

    @classmethod
    def read(cls, folder: Path, name: str, device: torch.device) -> "WhisperFiles":
        if (folder / "model.bin").stat().st_size > _LARGEST_FILE_BYTES:
            raise ValueError(f"{name} is larger than whisper-small.")
        variables, vocabulary = whisper_files.read_model(folder), WhisperVocabulary(folder)
        positions = {side: len(variables[f"{side}/position_encodings/encodings"]) for side in _POSITIONS}
        if positions != _POSITIONS or variables["encoder/num_heads"] != variables["decoder/num_heads"]:
            raise ValueError(f"{name} does not have Whisper's usual shape.")
        return cls(WhisperInfo(name, vocabulary.languages), variables, vocabulary, device)

    @property
    def size_bytes(self) -> int:
        return whisper_bytes(self.variables, self._dtype)

    def load(self) -> WhisperStage:
        return WhisperStage(self.variables, self.vocabulary, self.device, self._dtype)

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float16 if self.device.type == "cuda" else torch.float32  # Whisper was trained in fp16
