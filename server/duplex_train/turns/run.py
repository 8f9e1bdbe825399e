"""One run of `duplex-train turns`, from calls to a predictor and its report, and offline prediction with the result."""

import re
import shutil
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError
from torch import Tensor

from duplex_bench.results.cut_offs import Silence
from duplex_model import hub
from duplex_model.engine import INPUT_RATE, Samples
from duplex_model.errors import BadInputError, StartupError
from duplex_model.minicpmo.loading.devices import open_device
from duplex_model.options import DEFAULT_TURN_MODEL, NO_TURN_MODEL
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.turn_model import TurnModel, load_turn_model
from duplex_model.speech.turn_predictor import FORMAT, FORMAT_KEY, SERVED_FILE, WEIGHTS_FILE, WINDOW_BLOCKS
from duplex_train.turns import cache, calls, report
from duplex_train.turns.backbone import WHOLE, Backbone
from duplex_train.turns.cache import Cache, DamagedCacheError, Example
from duplex_train.turns.labels import HORIZONS, TARGETS, Decision, label
from duplex_train.turns.minicpmo import MiniCPMO
from duplex_train.turns.predictor import Predictor, Window, export
from duplex_train.turns.training import Trainer, calibration, load_tensors, logits_of, save_tensors
from duplex_train.turns.whisper import Whisper

BACKBONES: dict[str, Callable[[str, torch.device], Backbone]] = {"whisper": Whisper, "minicpmo": MiniCPMO}
_CHECKPOINT = "checkpoint.safetensors"
_CALL_ID = re.compile(r"[0-9a-f]{32}")
_PROGRESS_EVERY_S = 10
_SERVED_CHECKS, _SERVED_TOLERANCE = 200, 0.01


class CachedCall(NamedTuple):
    path: Path
    cache: Cache


def say(text: str) -> None:
    print("".join(each if each.isprintable() else "?" for each in text), file=sys.stderr, flush=True)


def progress(title: str) -> Callable[[float], None]:
    """Prints whole lines, which also read well in a log."""
    began = shown = time.monotonic()

    def show(share: float) -> None:
        nonlocal shown
        if (now := time.monotonic()) - shown > _PROGRESS_EVERY_S:
            shown = now
            say(f"  {title}: {share:.0%} after {now - began:.0f} s")

    return show


def device_named(name: str) -> torch.device:
    return open_device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)


def train(
    paths: Sequence[Path], out: Path, *, backbone: str, model: str, device: str, epochs: int, smart_turn: str | None
) -> report.Report:
    if not (found := calls.find(paths, out)):
        raise BadInputError(f"There are no files in {', '.join(map(str, paths))}.")
    out.mkdir(parents=True, exist_ok=True)
    (out / "cache").mkdir(mode=0o700, exist_ok=True)  # it holds the callers' voices, encoded
    try:
        lock = FileLock(out / "cache" / "lock").acquire(blocking=False)
    except Timeout:
        raise StartupError(f"Another run is training in {out}.", "Wait for it, or give another --out.") from None
    with lock:
        notes: list[str] = []
        baseline = _baseline(smart_turn, notes)
        if folder := hub.local_folder(model):
            model = str(folder.resolve())
        predictor = Predictor(BACKBONES[backbone](model, device_named(device)))
        usable, unused = _cache_all(found, out / "cache", predictor)
        notes += [f"'{each.path}': {problem}" for each in usable for problem in each.cache.manifest.problems]
        splits = split(usable)
        losses = _fit(predictor, splits, out / "cache" / _CHECKPOINT, epochs)
        if decisions := _decisions(splits["validation"]):
            logits = logits_of(predictor, _examples(splits["validation"], steps=False))
            predictor.calibration.copy_(calibration(logits, [each.pause_ms is None for each in decisions]))
        else:
            notes.append("The score is not calibrated, since there were no validation calls with ends or pauses.")
        say("Scoring the held-out calls.")
        difference = _save(predictor, out, [*splits["held_out"], *splits["training"]])
        result = report.Report(
            **dict(_compare(predictor, splits["held_out"], baseline)),
            backbone=backbone,
            model=_text(model),
            splits={name: _describe(each) for name, each in splits.items()},
            unused=list(map(_text, unused)),
            notes=list(map(_text, notes)),
            layer_weights=dict(zip(predictor.backbone.layers, predictor.fusion.softmax(0).tolist(), strict=True)),
            step_auc=_step_auc(predictor, splits["held_out"]),
            validation_losses=losses,
            cache_cosine=min(each.cache.manifest.cosine for each in usable),
            served_difference=difference,
        )
        (out / "report.json").write_text(result.model_dump_json(indent=1), "utf-8")
        (out / "report.html").write_text(report.html(result), "utf-8")
        for stale in set((out / "cache").iterdir()) - {each.cache.folder for each in usable}:
            if _CALL_ID.fullmatch(stale.name):
                shutil.rmtree(stale)
    return result


def split(usable: Sequence[CachedCall]) -> dict[str, list[CachedCall]]:
    """By call, in the order of their hashes: steps of one call are too alike to test each other."""
    ordered = sorted(usable, key=lambda each: each.cache.folder.name)
    held_out = max(len(ordered) > 1, round(len(ordered) / 4))
    validated = held_out + max(len(ordered) > 2, round(len(ordered) / 8))
    return {"training": ordered[validated:], "validation": ordered[held_out:validated], "held_out": ordered[:held_out]}


def _baseline(model: str | None, notes: list[str]) -> TurnModel | None:
    try:
        return None if model == NO_TURN_MODEL else load_turn_model(model or DEFAULT_TURN_MODEL)
    except StartupError as error:
        if model:
            raise StartupError(error.cause, f"Give --smart-turn its .onnx file, or {NO_TURN_MODEL}.") from None
        notes.append(f"Smart Turn is left out. {error.cause} Give --smart-turn its .onnx file.")
        say(notes[-1])
        return None


def _cache_all(paths: Sequence[Path], root: Path, predictor: Predictor) -> tuple[list[CachedCall], list[str]]:
    activity, usable, unused = VoiceActivity.load(), dict[str, CachedCall](), []
    for number, path in enumerate(paths, 1):
        say(f"Call {number} of {len(paths)}: {path}")
        try:
            if (name := calls.identify(path)) in usable:
                raise BadInputError(f"'{path}' is a copy of '{usable[name].path}'.")
            usable[name] = CachedCall(path, _cache_one(path, root / name, predictor, activity))
        except BadInputError as error:
            unused.append(str(error) if path.name in str(error) else f"'{path}': {error}")
            say(f"  Not used: {unused[-1]}")
    if not usable:
        raise BadInputError("None of these is a call that can be used.")
    return list(usable.values()), unused


def _cache_one(path: Path, folder: Path, predictor: Predictor, activity: VoiceActivity) -> Cache:
    call = calls.read(path, video=predictor.backbone.sees_video)
    try:
        if (cached := Cache.open(folder, predictor.backbone)) and cached.manifest.audio == call.caller.checksum:
            say("  It is already cached.")
            return cached
    except DamagedCacheError as error:
        say(f"  {error.cause} The call is encoded again.")
    labels = label(call, activity)
    for spans, side in ((labels.caller, "the caller, on the left"), (labels.other, "the other side, on the right")):
        if not spans:
            raise BadInputError(f"'{path}' has no speech from {side}.")
    cached = cache.write(folder, predictor.backbone, call.caller, labels, progress("Encoding"))
    cached.manifest.problems += call.problems
    cache.verify(cached, predictor, call.caller, progress("Verifying"))
    return cached


def _fit(predictor: Predictor, splits: dict[str, list[CachedCall]], checkpoint: Path, epochs: int) -> list[float]:
    trainer = Trainer(predictor, _examples(splits["training"]), _examples(splits["validation"]), epochs)
    used = [*splits["training"], *splits["validation"]]
    names = sorted(f"{each.cache.folder.name}:{each.cache.manifest.audio}" for each in used)
    run = f"{used[0].cache.manifest.model} {epochs} {len(splits['validation'])} {' '.join(names)}"
    if trainer.resume(checkpoint, run):
        say(f"Resuming at step {trainer.done} of {trainer.steps}.")
    else:
        again = " The checkpoint is damaged, or of other calls or options." if checkpoint.exists() else ""
        say(f"Training from the start, for {trainer.steps} steps.{again}")
    trainer.fit(progress("Training"), lambda: trainer.save(checkpoint, run))
    return trainer.losses


def _save(predictor: Predictor, out: Path, checked: Sequence[CachedCall]) -> float | None:
    """Returns how far the served model's scores are from the offline ones, at most."""
    backbone, difference = predictor.backbone, None
    if isinstance(backbone, Whisper):
        export(predictor, backbone, partial := out / "cache" / SERVED_FILE)
        served, difference = load_turn_model(str(partial)), 0.0
        offline = _scores(predictor, _examples(checked, steps=False)[:_SERVED_CHECKS])
        for score, clip in zip(offline, _clips(checked), strict=False):
            difference = max(difference, abs(served.probability(clip) - score))
        if difference > _SERVED_TOLERANCE:
            cause = f"The exported model's scores differ from the offline ones by {difference:.3f}."
            raise StartupError(cause, "If a call was changed during this run, run it again.")
        shutil.move(partial, out / SERVED_FILE)
    else:
        (out / SERVED_FILE).unlink(missing_ok=True)
    about = {"backbone": backbone.kind, "model": _text(backbone.model), "fingerprint": backbone.fingerprint}
    save_tensors(out / WEIGHTS_FILE, predictor.trained(), {FORMAT_KEY: str(FORMAT), **about})
    return difference


def _compare(predictor: Predictor, held_out: Sequence[CachedCall], baseline: TurnModel | None) -> report.Comparison:
    def silences(scores: Sequence[float]) -> list[Silence]:
        return [Silence(each.pause_ms, score) for each, score in zip(_decisions(held_out), scores, strict=True)]

    theirs = silences([baseline.probability(clip) for clip in _clips(held_out)]) if baseline else None
    return report.compare(silences(_scores(predictor, _examples(held_out, steps=False))), theirs)


def _step_auc(predictor: Predictor, held_out: Sequence[CachedCall]) -> dict[str, list[float | None]]:
    if not (examples := [example for each in held_out for example in each.cache.steps()]):
        return {name: [None] * HORIZONS for name in TARGETS}
    targets = torch.cat([each.targets for each in examples])
    return report.step_auc(logits_of(predictor, examples).numpy(), targets.numpy())


def _examples(some: Sequence[CachedCall], *, steps: bool = True) -> list[Example]:
    return [example for each in some for example in (*each.cache.decisions(), *(each.cache.steps() if steps else ()))]


def _decisions(some: Sequence[CachedCall]) -> list[Decision]:
    return [decision for each in some for decision in each.cache.manifest.labels.decisions]


def _clips(some: Sequence[CachedCall]) -> Iterator[Samples]:
    for each in some:
        samples = calls.read(each.path, video=False).caller.samples
        yield from (samples[decision.start : decision.end] for decision in _decisions([each]))


def _scores(predictor: Predictor, examples: Sequence[Example]) -> list[float]:
    return predictor.score(logits_of(predictor, examples).to(predictor.backbone.device)).tolist() if examples else []


def _describe(some: Sequence[CachedCall]) -> report.Split:
    minutes = sum(each.cache.manifest.labels.seconds for each in some) / 60
    return report.Split(calls=[_text(each.path) for each in some], minutes=minutes, decisions=len(_decisions(some)))


def _text(name: object) -> str:
    """A file's name need not be UTF-8."""
    return str(name).encode(errors="replace").decode()


def load(folder: Path, model: str | None, device: str) -> Predictor:
    path, fix = folder / WEIGHTS_FILE, "Give the --out of a finished `duplex-train turns`."
    try:
        tensors, about = load_tensors(path)
    except (OSError, SafetensorError) as error:
        raise StartupError(f"{path} cannot be read: {error}.", fix) from None
    if about.get(FORMAT_KEY) != str(FORMAT):
        raise StartupError(f"{path} has format {about.get(FORMAT_KEY)}, and this version reads format {FORMAT}.", fix)
    backbone = BACKBONES[about["backbone"]](model or about["model"], device_named(device))
    if backbone.fingerprint != about["fingerprint"]:
        cause = f"{path} was trained on other weights than those of {backbone.model}."
        raise StartupError(cause, "Give --model the ones that it was trained on.")
    predictor = Predictor(backbone)
    predictor.restore(tensors)
    return predictor


@torch.no_grad()
def predict(predictor: Predictor, path: Path) -> Iterator[dict[str, Any]]:
    """Each step's probabilities, and then the score of each silence."""
    backbone = predictor.backbone
    call = calls.read(path, video=backbone.sees_video)
    history: deque[Tensor] = deque(maxlen=WINDOW_BLOCKS - 1)
    for index, block in enumerate(backbone.encode(call.caller)):
        window = Window(list(history), [block[phase] for phase in range(calls.PHASES)])
        history.append(block[WHOLE])
        for step, rows in enumerate(predictor([window]).sigmoid().tolist(), index * calls.PHASES + 1):
            if step * calls.STEP_SAMPLES <= len(call.other):
                targets = {name: [round(each, 4) for each in row] for name, row in zip(TARGETS, rows, strict=True)}
                yield {"type": "step", "t": round(step * calls.STEP_S, 1), **targets}
    for each in label(call, VoiceActivity.load()).decisions:
        *before, last = (block[WHOLE] for block in backbone.encode(call.caller.clip(*each[:2]), lambda step: False))
        score = float(predictor.score(predictor([Window(before, [last])])))
        yield {"type": "silence", "t": each.end / INPUT_RATE, "score": score, "pause_ms": each.pause_ms}
