"""Runs whole turns offline through the server's own Token2Wav stage."""

import gc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from duplex_model.errors import StartupError
from duplex_model.hub import local_folder
from duplex_model.minicpmo.files import FULL_SIZE, RESTORE_FILES, TOKEN2WAV, fetch, token2wav_folder
from duplex_model.minicpmo.loading.devices import open_device, token2wav_dtype
from duplex_model.minicpmo.loading.flow_predictor import FlowPredictor, fingerprint
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.minicpmo.loading.token2wav_files import Token2WavFiles
from duplex_model.minicpmo.model import read_default_voice
from duplex_model.minicpmo.nn.token2wav.config import LOOKAHEAD_CODES, MAX_CALL_CODES, SILENCE_CODE
from duplex_model.minicpmo.nn.token2wav.model import Token2Wav
from duplex_model.minicpmo.nn.weights import Weights
from duplex_model.minicpmo.options import RELEASED_MODEL, ModelOptions
from duplex_model.minicpmo.processing.voice_prompt import VoicePrompt
from duplex_model.minicpmo.runtime.scheduler import after_moves
from duplex_model.minicpmo.runtime.token2wav import Prime, Token2WavStage, Vocode
from duplex_model.minicpmo.runtime.token2wav_graphs import Speech

_FEWEST_CODES = 8  # in a chunk that is not final (SPEC 8.1)


@dataclass(frozen=True)
class Turn:
    voice: VoicePrompt
    codes: NDArray[np.int64]
    seed: int  # of the first chunk's length, and in a capture of the solver's noise

    def chunks(self) -> Iterator[tuple[list[int], bool]]:
        """Each chunk's codes and whether it is final. As in a call, the first may be short."""
        codes = [SILENCE_CODE] * LOOKAHEAD_CODES + self.codes.tolist()
        size = int(np.random.default_rng(self.seed).integers(_FEWEST_CODES, MAX_CALL_CODES + 1))
        while len(codes) > size:
            yield codes[:size], False
            codes, size = codes[size - LOOKAHEAD_CODES :], MAX_CALL_CODES
        yield codes, True


class Checkpoint:
    """The Token2Wav of the model that a server with these options would load."""

    def __init__(self, options: ModelOptions) -> None:
        self.options, self.device = options, open_device(options.device)
        self.dtype = token2wav_dtype(options, self.device)
        if options.random_weights and options.model == RELEASED_MODEL and not local_folder(options.model):
            self.folder = FULL_SIZE
        else:
            self.folder = fetch(options.model, weights=not options.random_weights, speech=True)
        own = self.folder / TOKEN2WAV if options.random_weights else token2wav_folder(self.folder)
        if not options.random_weights and not (own / "flow.pt").is_file():
            raise StartupError(f"The checkpoint has no file {own / 'flow.pt'}.", RESTORE_FILES)
        random = RandomTensors(self.device) if options.random_weights else None
        self.files = Token2WavFiles.open(own, random)
        self.files.check()
        self.config = self.files.config
        self.fingerprint = fingerprint(self.config, self.files.flow)
        self.default_voice = read_default_voice(self.folder)


class Synthesiser:
    """As in a server, a GPU runs fp16 in graphs, and runs a chunk that overflows again in fp32."""

    def __init__(self, checkpoint: Checkpoint, predictor: FlowPredictor | None, speakers: int, *, trace: bool) -> None:
        gc.collect()  # an earlier stage and its graphs are a cycle
        torch.cuda.empty_cache()
        files, steps, self.models = checkpoint.files, checkpoint.options.flow_steps, list[Token2Wav]()
        for dtype in dict.fromkeys([checkpoint.dtype, torch.float32]):
            flow, hift = (Weights(source, checkpoint.device, dtype) for source in (files.flow, files.hift))
            parts = flow, hift, files.config
            self.models.append(predictor.token2wav(*parts) if predictor else Token2Wav(*parts, steps))
        model, fallback = [*self.models, None][:2]
        assert model
        self.stage = Token2WavStage(model, fallback, speakers=speakers, voices=2, max_batch=speakers, trace=trace)

    def draw_noise(self, seed: int) -> None:
        """Replaces the solver's fixed noise, in place, since the graphs hold its address."""
        noise = torch.randn(self.models[0].noise.shape, generator=torch.Generator().manual_seed(seed + 1))
        for model in self.models:
            model.noise.copy_(noise)

    def run(self, requests: Sequence[Prime | Vocode]) -> list[Speech]:
        stage, results = self.stage, list[Speech]()
        for start in range(0, len(requests), rows := stage.limits[0]):
            work = stage.plan(requests[start : start + rows])
            results += stage.thread.call(partial(after_moves, stage, work))
            for pool in stage.pools.values():
                pool.end_batch()
        return results

    def speak(self, turn: Turn) -> Iterator[Speech]:
        """The result of the voice prompt, and then of each chunk."""
        state = self.stage.new_state()
        try:
            yield from self.run([Prime(turn.voice, state)])
            for index, (codes, final) in enumerate(turn.chunks()):
                yield from self.run([Vocode(state, codes, final, seed=index)])
        finally:
            state.clear()
