"""One run of `duplex-train turns`, from calls to a predictor and its report."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout

from duplex_bench.results.cut_offs import Silence
from duplex_model.engine import Samples
from duplex_model.errors import BadInputError, StartupError
from duplex_model.options import DEFAULT_TURN_MODEL, NO_TURN_MODEL
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.turn_model import TurnModel, load_turn_model
from duplex_model.speech.turn_predictor import SERVED_FILE, TurnPredictor
from duplex_train.console import progress, say
from duplex_train.staging import staged
from duplex_train.turns import cache, calls, report, stored
from duplex_train.turns.cache import Cache, DamagedCacheError, Example
from duplex_train.turns.labels import HORIZONS, TARGETS, Decision, label
from duplex_train.turns.predictor import Predictor, export
from duplex_train.turns.stored import as_text
from duplex_train.turns.training import Trainer, calibration, logits_of
from duplex_train.turns.whisper import Whisper

_CHECKPOINT = "checkpoint.safetensors"
_SERVED_CHECKS, _SERVED_TOLERANCE = 200, 0.01


class CachedCall(NamedTuple):
    """All that a run needs of a call, which is read only once: a server may delete a recording at any time."""

    path: Path
    cache: Cache
    smart_turn: Sequence[float]  # its score for each decision, if it is run
    clips: Sequence[Samples]  # of the first decisions, if any, for checking the served model


def train(
    paths: Sequence[Path], out: Path, *, backbone: str, model: str, device: str, epochs: int, smart_turn: str | None
) -> report.Report:
    if not (found := calls.find(paths, out)):
        raise BadInputError(f"There are no files in {', '.join(map(str, paths))}.")
    if backbone != Whisper.kind and (out / SERVED_FILE).exists():
        raise StartupError(f"{out} holds a predictor for serving, which this would remove.", "Give another --out.")
    (work := out / "cache").mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(work / "lock").acquire(blocking=False)
    except Timeout:
        raise StartupError(f"Another run is training in {out}.", "Wait for it, or give another --out.") from None
    with lock:
        notes: list[str] = []
        baseline = _baseline(smart_turn, notes)
        predictor = stored.untrained(backbone, model, device)
        usable, unused = _cache_all(found, work, predictor, baseline)
        notes += [f"'{each.path}': {problem}" for each in usable for problem in each.cache.manifest.problems]
        splits = split(usable)
        losses = _fit(predictor, splits, work / _CHECKPOINT, epochs)
        if decisions := _decisions(splits["validation"]):
            logits = logits_of(predictor, _examples(splits["validation"], steps=False))
            predictor.calibration.copy_(calibration(logits, [each.pause_ms is None for each in decisions]))
        else:
            notes.append("The score is not calibrated, since there were no validation calls with ends or pauses.")
        say("Scoring the held-out calls.")
        with staged(out, work) as folder:
            stored.save(predictor, folder)
            result = report.Report(
                **dict(_compare(predictor, splits["held_out"])),
                backbone=backbone,
                model=as_text(predictor.backbone.model),
                splits={name: _describe(each) for name, each in splits.items()},
                unused=list(map(as_text, unused)),
                notes=list(map(as_text, notes)),
                layer_weights=dict(zip(predictor.backbone.layers, predictor.fusion.softmax(0).tolist(), strict=True)),
                step_auc=_step_auc(predictor, splits["held_out"]),
                validation_losses=losses,
                cache_cosine=min(each.cache.manifest.cosine for each in usable),
                served_difference=_export(predictor, folder / SERVED_FILE, usable),
            )
            (folder / "report.json").write_text(result.model_dump_json(indent=1), "utf-8")
            (folder / "report.html").write_text(report.html(result), "utf-8")
        cache.remove_others(work, [each.cache for each in usable])
    return result


def split(usable: Sequence[CachedCall]) -> dict[str, list[CachedCall]]:
    """By call, in the order of their hashes: steps of one call are too alike to test each other."""
    ordered = sorted(usable, key=lambda each: each.cache.folder.name)
    held_out = max(len(ordered) > 1, round(len(ordered) / 4))
    validated = held_out + max(len(ordered) > 2, round(len(ordered) / 8))
    return {"training": ordered[validated:], "validation": ordered[held_out:validated], "held_out": ordered[:held_out]}


def _baseline(model: str | None, notes: list[str]) -> TurnModel | None:
    fix = f"Give --smart-turn its .onnx file, or {NO_TURN_MODEL}."
    try:
        loaded = None if model == NO_TURN_MODEL else load_turn_model(model or DEFAULT_TURN_MODEL)
    except StartupError as error:
        if model:
            raise StartupError(error.cause, fix) from None
        notes.append(f"Smart Turn is left out. {error.cause} Give --smart-turn its .onnx file.")
        say(notes[-1])
        return None
    if isinstance(loaded, TurnPredictor):
        raise StartupError(f"{model} is not Smart Turn, and may have been trained on the held-out calls.", fix)
    return loaded


def _cache_all(
    paths: Sequence[Path], root: Path, predictor: Predictor, baseline: TurnModel | None
) -> tuple[list[CachedCall], list[str]]:
    activity, usable, unused, checks = VoiceActivity.load(), dict[tuple[int, int], CachedCall](), [], _SERVED_CHECKS
    for number, path in enumerate(paths, 1):
        say(f"Call {number} of {len(paths)}: {path}")
        try:
            folder, call = root / calls.identify(path), calls.read(path, video=predictor.backbone.sees_video)
            if (audio := (call.caller.checksum, zlib.crc32(call.other.tobytes()))) in usable:
                raise BadInputError(f"'{path}' is a copy of '{usable[audio].path}'.")
            cached = _cache_one(path, call, folder, predictor, activity)
        except BadInputError as error:
            unused.append(str(error) if path.name in str(error) else f"'{path}': {error}")
            say(f"  Not used: {unused[-1]}")
            continue
        clips = [call.caller.samples[each.start : each.end] for each in cached.manifest.labels.decisions]
        scores = [baseline.probability(clip) for clip in clips] if baseline else []
        checked = [clip.copy() for clip in clips[:checks]]  # a view would keep the whole call
        checks -= len(checked)
        usable[audio] = CachedCall(path, cached, scores, checked)
    if not usable:
        raise BadInputError("None of these is a call that can be used.")
    return list(usable.values()), unused


def _cache_one(path: Path, call: calls.Call, folder: Path, predictor: Predictor, activity: VoiceActivity) -> Cache:
    labels = label(call, activity)
    for spans, side in ((labels.caller, "the caller, on the left"), (labels.other, "the other side, on the right")):
        if not spans:
            raise BadInputError(f"'{path}' has no speech from {side}.")
    try:
        cached = Cache.open(folder, predictor.backbone)
        if cached and (cached.manifest.audio, cached.manifest.labels) == (call.caller.checksum, labels):
            say("  It is already cached.")
            return cached
    except DamagedCacheError as error:
        say(f"  {error.cause} The call is encoded again.")
    cached = cache.write(folder, predictor.backbone, call.caller, labels, progress("Encoding"))
    cached.manifest.problems += call.problems
    cache.verify(cached, predictor, call.caller, progress("Verifying"))
    return cached


def _fit(predictor: Predictor, splits: dict[str, list[CachedCall]], checkpoint: Path, epochs: int) -> list[float]:
    trainer = Trainer(predictor, _examples(splits["training"]), _examples(splits["validation"]), epochs)
    used = [each.cache for each in (*splits["training"], *splits["validation"])]
    made_from = {"model", "audio", "labels"}
    names = [f"{c.folder.name}:{zlib.crc32(c.manifest.model_dump_json(include=made_from).encode())}" for c in used]
    run = f"{epochs} {len(splits['validation'])} {' '.join(names)}"
    if trainer.resume(checkpoint, run):
        say(f"Resuming at step {trainer.done} of {trainer.steps}.")
    else:
        again = " The checkpoint of an earlier run does not apply." if checkpoint.exists() else ""
        say(f"Training from the start, for {trainer.steps} steps.{again}")
    trainer.fit(progress("Training"), lambda: trainer.save(checkpoint, run))
    return trainer.losses


def _export(predictor: Predictor, path: Path, checked: Sequence[CachedCall]) -> float | None:
    """Returns how far the served model's scores are from the offline ones, at most. None if it cannot be served."""
    if not isinstance(predictor.backbone, Whisper):
        return None
    export(predictor, predictor.backbone, path)
    served, difference = load_turn_model(str(path)), 0.0
    for call in checked:
        for clip, score in zip(call.clips, _scores(predictor, call.cache.decisions()[: len(call.clips)]), strict=True):
            difference = max(difference, abs(served.probability(clip) - score))
    if difference > _SERVED_TOLERANCE:
        cause = f"The exported model's scores differ from the offline ones by {difference:.3f}."
        raise StartupError(cause, "Install the versions of torch and onnxruntime in constraints.txt.")
    return difference


def _compare(predictor: Predictor, held_out: Sequence[CachedCall]) -> report.Comparison:
    def silences(scores: Sequence[float]) -> list[Silence]:
        return [Silence(each.pause_ms, score) for each, score in zip(_decisions(held_out), scores, strict=True)]

    ours, theirs = _scores(predictor, _examples(held_out, steps=False)), [x for c in held_out for x in c.smart_turn]
    return report.compare(silences(ours), silences(theirs) if theirs else None)


def _step_auc(predictor: Predictor, held_out: Sequence[CachedCall]) -> dict[str, list[float | None]]:
    if not (examples := [example for each in held_out for example in each.cache.steps()]):
        return {name: [None] * HORIZONS for name in TARGETS}
    targets = torch.cat([each.targets for each in examples])
    return report.step_auc(logits_of(predictor, examples).numpy(), targets.numpy())


def _examples(some: Sequence[CachedCall], *, steps: bool = True) -> list[Example]:
    return [example for each in some for example in (*each.cache.decisions(), *(each.cache.steps() if steps else ()))]


def _decisions(some: Sequence[CachedCall]) -> list[Decision]:
    return [decision for each in some for decision in each.cache.manifest.labels.decisions]


def _scores(predictor: Predictor, examples: Sequence[Example]) -> list[float]:
    return predictor.score(logits_of(predictor, examples).to(predictor.backbone.device)).tolist() if examples else []


def _describe(some: Sequence[CachedCall]) -> report.Split:
    minutes = sum(each.cache.manifest.labels.seconds for each in some) / 60
    return report.Split(calls=[as_text(each.path) for each in some], minutes=minutes, decisions=len(_decisions(some)))
