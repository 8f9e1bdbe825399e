"""A trained predictor's output for a whole call."""

from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from duplex_model.engine import INPUT_RATE
from duplex_model.speech.activity import VoiceActivity
from duplex_model.speech.turn_predictor import WINDOW_BLOCKS
from duplex_train.turns import calls
from duplex_train.turns.backbone import WHOLE
from duplex_train.turns.labels import TARGETS, label
from duplex_train.turns.predictor import Predictor, Window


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
