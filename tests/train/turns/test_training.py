import numpy as np
import pytest
import torch

from duplex_model.speech.media import read_audio
from duplex_train.turns import cache, labels, training
from duplex_train.turns.backbone import WHOLE
from duplex_train.turns.calls import Stream
from duplex_train.turns.predictor import turn_over
from duplex_train.turns.training import Trainer, logits_of
from tests.paths import VECTORS
from tests.train.turns.made import (
    RATE,
    cached,
    noise,
    perturbed,
    picture,
    predictor_on,
    quietly,
)


def test_gradients_reach_the_adapters_through_every_history_block(model, tmp_path):
    predictor, adapted = perturbed(predictor_on(model)), []
    window = cached(tmp_path / "cache", predictor, Stream(noise(9))).window(0, 8)
    name, first = next(
        (name, each) for name, each in predictor.named_modules() if name.endswith("v_proj.lora_B.default")
    )
    first.register_forward_hook(lambda module, inputs, output: adapted.append(output) or output.retain_grad())
    predictor([window])[-1].sum().backward()
    lengths = list(map(len, predictor.backbone.context(window.history)))
    assert len(lengths) >= 7
    assert all(part.any() for part in adapted[0].grad[0, : sum(lengths)].split(lengths)), name
    assert all(each.grad.any() for each in predictor.trainable().values())
    assert all("lora_" in name for name, each in predictor.backbone.named_parameters() if each.grad is not None)


@pytest.mark.parametrize(("kind", "cue"), [("whisper", "audio"), ("minicpmo", "audio"), ("minicpmo", "video")])
def test_it_learns_a_planted_cue_and_nothing_from_shuffled_targets(kind, cue, request, tmp_path):
    """Each call is a second of speech and noise. A tone or a colour tells whether its silence is an end."""
    predictor, rng = predictor_on(request.getfixturevalue(kind)), np.random.default_rng(0)
    speech, untrained = read_audio(VECTORS / "inputs/speech.wav"), predictor.trained()
    examples, is_end = [], np.arange(96) % 2 == 0
    for index, ends in enumerate(is_end):
        samples = speech[index * RATE // 2 :][:RATE] / 4 + noise(1, index) / 10
        if cue == "audio" and ends:
            samples[RATE // 2 :] += 0.2 * np.sin(np.arange(RATE // 2) * rng.uniform(0.5, 0.52), dtype=np.float32)
        frames = [None] * WHOLE + [picture(int(rng.integers(80)) + 170 * int(ends))] if cue == "video" else []
        found = labels.from_activity(4, [(0, 0.8), *[(1.6, 4)] * (not ends)], [], {0: (0, RATE)})
        folder = tmp_path / str(index)
        examples += cache.write(folder, predictor.backbone, Stream(samples, frames), found, quietly).decisions()

    def learned_bits(targets):
        """Of the one bit in a held-out call. An AUC would be 0 or 1 for the faintest weight on so clean a cue."""
        predictor.restore(untrained)
        taught = [each._replace(targets=examples[at].targets) for each, at in zip(examples, targets, strict=False)]
        Trainer(predictor, taught, [], epochs=20 if kind == "whisper" else 5).fit(quietly)
        logits, truth = turn_over(logits_of(predictor, examples[48:])), torch.tensor(is_end[48:]).float()
        return 1 - float(torch.nn.functional.binary_cross_entropy_with_logits(logits, truth)) / np.log(2)

    assert learned_bits(np.arange(48)) > 0.25
    # Half of each kind get the other's targets. A plain shuffle of so few would agree a little with the cue by chance.
    is_swapped = rng.permutation(24).repeat(2) < 12
    assert learned_bits(np.arange(48) ^ is_swapped) < 0.025


def test_calibration_moves_the_threshold_to_one_half_and_never_reverses_the_order():
    rng = np.random.default_rng(0)
    truth = rng.normal(0, 2, 3000)
    is_end = (rng.random(3000) < 1 / (1 + np.exp(-truth))).tolist()
    logits = torch.tensor(2 * truth - 3)[:, None, None].expand(-1, 3, 10)
    assert training.calibration(logits, is_end).tolist() == pytest.approx([0.5, 1.5], abs=0.12)
    assert training.calibration(-logits, is_end)[0] > 0
