import numpy as np
import pytest
import torch

from duplex_model.minicpmo.loading.flow_predictor import FlowPredictor, PredictorHeader
from duplex_model.minicpmo.loading.random_weights import RandomTensors
from duplex_model.minicpmo.nn.weights import Weights
from duplex_train.flow import training
from duplex_train.flow.capture import Recorder
from duplex_train.flow.evaluation import mel_error, speak
from duplex_train.flow.synthesis import Synthesiser, Turn
from duplex_train.flow.training import Batch, train
from tests.model.minicpmo.token2wav.harness import DEVICES, error, random_voice

CPU = torch.device("cpu")
HEADER = PredictorHeader(weights="", flow_steps=4, evaluations=2, method="predictor", layers=(0, 1), width=48)


def turn(seed, codes=100):
    return Turn(random_voice(25), np.random.default_rng(seed).integers(6561, size=codes), seed)


@pytest.fixture(scope="module")
def captures(open_checkpoint):
    recorder = Recorder(open_checkpoint(), 1, HEADER.layers)
    return [recorder.capture(turn(seed)) for seed in range(3)]


@pytest.mark.parametrize(("device", "limit"), [("cpu", 2e-4), pytest.param("cuda", 5e-3, marks=pytest.mark.gpu)])
def test_the_streamed_mel_is_the_offline_prediction(open_checkpoint, device, limit):
    checkpoint = open_checkpoint(device)
    config, random = checkpoint.config, RandomTensors(CPU)
    capture = Recorder(checkpoint, 1, HEADER.layers).capture(turn(0))
    batch = Batch.gather([(capture, index) for index in range(len(capture.header.chunk_frames))], config.guidance, CPU)
    predicted = batch.predict(HEADER.network(Weights(random, CPU, torch.float32), config))
    offline, jumped = (
        torch.cat([mel[:frames] for mel, frames in zip(padded, batch.frames, strict=True)]).numpy()
        for padded in (predicted, batch.samples[:, :, -1])
    )

    tensors = {name: random(name, shape) for name, shape in HEADER.manifest(config).items()}
    server = Synthesiser(checkpoint, FlowPredictor(None, HEADER, tensors), speakers=1, trace=True)
    server.draw_noise(0)
    assert error(speak(server, turn(0)).mel, offline) < limit
    assert error(jumped, offline) > 0.1


@pytest.mark.parametrize("device", DEVICES)
def test_training_beats_the_jump_on_a_turn_and_noise_that_it_has_not_seen(open_checkpoint, captures, tmp_path, device):
    checkpoint = open_checkpoint(device)
    tensors, _ = train(captures, HEADER, checkpoint.config, checkpoint.device, 80, tmp_path / "state")
    jump = FlowPredictor(None, HEADER.model_copy(update={"method": "jump"}), {})
    full, jumped, predicted = (
        [speak(Synthesiser(checkpoint, method, speakers=1, trace=True), turn(9, 40))]
        for method in (None, jump, FlowPredictor(None, HEADER, {name: t.detach() for name, t in tensors.items()}))
    )
    assert mel_error(predicted, full).mean < 0.8 * mel_error(jumped, full).mean


def test_an_interrupted_run_resumes_to_the_same_weights(open_checkpoint, captures, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SAVE_EVERY", 2)
    monkeypatch.setattr(training, "BATCH_CHUNKS", 3)
    arguments = captures, HEADER, open_checkpoint().config, CPU, 6
    expected, errors = train(*arguments, tmp_path / "whole")
    gather, batches = Batch.gather, []

    def interrupted(*given):
        batches.append(given)
        if len(batches) == 4:
            raise KeyboardInterrupt
        return gather(*given)

    monkeypatch.setattr(Batch, "gather", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(*arguments, tmp_path / "state")
    resumed, resumed_errors = train(*arguments, tmp_path / "state")
    assert len(batches) == 4 + 4
    assert resumed_errors == errors
    assert all(torch.equal(resumed[name], tensor) for name, tensor in expected.items())
