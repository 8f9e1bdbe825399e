"""The phases of `duplex-train flow`: codes, capture, training, and the comparison of the methods."""

import shlex
import shutil
import wave
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

import torch
from filelock import FileLock, Timeout

from duplex_model.engine import OUTPUT_RATE, Samples
from duplex_model.errors import BadInputError, StartupError
from duplex_model.minicpmo.files import read_json
from duplex_model.minicpmo.loading.flow_predictor import WINNER_FILE, FlowPredictor, Method, PredictorHeader
from duplex_model.minicpmo.loading.tensor_file import write_tensor_file
from duplex_model.minicpmo.processing.voice_prompt import CODES_PER_SECOND
from duplex_train.console import say, with_progress
from duplex_train.flow.capture import Capture, Recorder
from duplex_train.flow.corpus import Corpus, Source, build_corpus, read_sources, read_voices
from duplex_train.flow.evaluation import MelError, Spoken, mel_error, speak, time_stage
from duplex_train.flow.report import FULL, MethodResult, Report
from duplex_train.flow.settings import Settings
from duplex_train.flow.synthesis import Checkpoint, Synthesiser, Turn
from duplex_train.flow.training import train
from duplex_train.flow.workspace import digest, earlier
from duplex_train.staging import staged

_REPLAY_LIMIT = 0.02  # not zero, since a run may resume on another kind of GPU
_DEFAULT_CALLS = {"cuda": 128, "cpu": 1}


def run(settings: Settings) -> None:
    out, work = settings.out, settings.out / "work"
    sources, voices = read_sources(settings), read_voices(settings.voices, out)
    say("Reading the checkpoint.")
    checkpoint = Checkpoint(settings.model)
    try:
        for folder in ("codes", "captures", "training"):
            (work / folder).mkdir(parents=True, exist_ok=True)
        with FileLock(work / "lock", timeout=0), staged(out, work) as result:
            report = _run(settings, checkpoint, sources, voices or [checkpoint.default_voice], result)
    except Timeout:
        raise StartupError(f"Another run is using {out}.", "Wait for it, or pass another --out.") from None
    except torch.OutOfMemoryError:
        raise StartupError("The GPU ran out of memory.", "Stop other programs, or lower --calls.") from None
    print(report.summary())
    print(f"\nThe report is {out / 'report.html'}. To serve the winner, add: --flow-predictor {shlex.quote(str(out))}")


def _run(
    settings: Settings, checkpoint: Checkpoint, sources: Sequence[Source], voices: Sequence[Samples], result: Path
) -> Report:
    work, device, blocks = settings.out / "work", checkpoint.device, checkpoint.config.estimator_blocks
    header = PredictorHeader(
        weights=checkpoint.fingerprint,
        flow_steps=settings.model.flow_steps,
        evaluations=settings.evaluations,
        method="predictor",
        layers=tuple(sorted({(blocks - 1) // 2, blocks - 1})),  # the middle block and the last
        width=settings.width,
    )
    corpus = build_corpus(checkpoint, sources, voices, settings.takes, work / "codes")
    captures, replay_error = _capture(checkpoint, header, corpus.training, work / "captures")
    state = work / "training" / f"{digest(header, settings.updates, [p.name for p in captures])}.safetensors"
    tensors, errors = train(list(captures.values()), header, checkpoint.config, device, settings.updates, state)

    predictors: dict[str, FlowPredictor | None] = {FULL: None}
    for method in reversed(get_args(Method)):
        path = result / f"{method}.safetensors"
        write_tensor_file(path, header.model_copy(update={"method": method}), tensors if method == "predictor" else {})
        predictors[method] = FlowPredictor.read(path, header.flow_steps)
    calls = settings.calls or _DEFAULT_CALLS[device.type]
    speakers = (calls + 1) // 2
    methods, other_noise = _compare(checkpoint, predictors, corpus, speakers, result / "samples")

    config_file = checkpoint.folder / "config.json"
    marked_random = config_file.is_file() and bool(read_json(config_file).get("random_weights"))
    report = Report(
        model=settings.model.model,
        weights=checkpoint.fingerprint,
        random_weights=settings.model.random_weights or marked_random,
        device=torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU",
        precision=str(checkpoint.dtype).removeprefix("torch."),
        calls=calls,
        speakers=speakers,
        voices=min(len(voices), len(corpus.training)),
        training_turns=len(corpus.training),
        training_seconds=sum(len(turn.codes) for turn in corpus.training) / CODES_PER_SECOND,
        held_out_turns=len(corpus.held_out),
        predictor_parameters=header.manifest(checkpoint.config).parameters,
        replay_error=replay_error,
        other_noise=other_noise,
        methods=methods,
        training_errors=errors,
    )
    winner = predictors[report.winner]
    assert winner
    write_tensor_file(result / WINNER_FILE, winner.header, winner.tensors)
    report.write(result)
    return report


def _capture(
    checkpoint: Checkpoint, header: PredictorHeader, turns: Sequence[Turn], folder: Path
) -> tuple[dict[Path, Capture], float]:
    """The captures, mapped from their files, and how far a replay of the first is from it."""
    recorder = Recorder(checkpoint, header.evaluations - 1, header.layers)
    origin = header.weights, header.flow_steps, header.evaluations, header.layers, checkpoint.dtype
    paths = {
        folder / f"{digest(*origin, turn.seed, turn.codes, *vars(turn.voice).values())}.safetensors": turn
        for turn in turns
    }
    needed = sum(recorder.size_bytes(turn) for path, turn in paths.items() if not path.exists())
    if needed > (free := shutil.disk_usage(folder).free):
        raise StartupError(
            f"The captures need {needed / 2**30:.1f} GiB, and {folder} has {free / 2**30:.1f} free.",
            "Free some space, lower --takes, or pass another --out.",
        )
    if kept := sum(path.exists() for path in paths):
        say(f"{kept} of {len(paths)} turns are already captured.")
    captures = {}
    for path, turn in with_progress(paths.items(), "Capturing"):
        if not (capture := earlier(path, Capture.read)):
            recorder.capture(turn).write(path)
        captures[path] = capture or Capture.read(path)
    path, first = next(iter(captures.items()))
    if not (error := recorder.replay_error(first)) <= _REPLAY_LIMIT:
        raise BadInputError(f"Replaying {path} gives other velocities, by {error:.2g}. Delete {folder} and run again.")
    return captures, error


def _compare(
    checkpoint: Checkpoint, predictors: Mapping[str, FlowPredictor | None], corpus: Corpus, speakers: int, folder: Path
) -> tuple[dict[str, MethodResult], MelError | None]:
    """Each method's result, from the file that a server would load. Also what other noise does to the full solver."""
    folder.mkdir()
    turns, held = [*corpus.held_out, *corpus.other_voice], len(corpus.held_out)
    spoken, reruns, other_noise = dict[str, list[Spoken]](), {}, None
    for name, predictor in predictors.items():
        synthesiser = Synthesiser(checkpoint, predictor, speakers=1, trace=True)
        spoken[name] = [speak(synthesiser, turn) for turn in with_progress(turns, f"Held-out turns, {name}")]
        reruns[name] = synthesiser.stage.fallbacks
        _write_wav(folder / f"{name}.wav", spoken[name][0].samples)
        if not predictor:
            synthesiser.draw_noise(0)
            again = [speak(synthesiser, turn) for turn in with_progress(corpus.held_out, "Held-out turns, other noise")]
            other_noise = mel_error(again, spoken[FULL][:held])

    results, full = {}, Synthesiser(checkpoint, None, speakers, trace=False)  # a trace takes time
    for name, predictor in predictors.items():
        del synthesiser  # so that its caches are freed before the next one's are made
        synthesiser = Synthesiser(checkpoint, predictor, speakers, trace=False) if predictor else full
        counts = with_progress(sorted({1, speakers}), f"Timing, {name}")
        timings = [time_stage(synthesiser, turns[0], count, full) for count in counts]
        results[name] = MethodResult(
            synthesiser.models[0].steps,
            mel_error(spoken[name][:held], spoken[FULL][:held]),
            mel_error(spoken[name][held:], spoken[FULL][held:]),
            timings[0].ms,
            timings[-1].ms,
            timings[-1].share,
            sum(pool.data.nbytes for pool in synthesiser.stage.pools.values()),
            reruns[name],
        )
    return results, other_noise


def _write_wav(path: Path, samples: Samples) -> None:
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, OUTPUT_RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
