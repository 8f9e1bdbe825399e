import numpy as np
import pytest
import torch

from duplex_model.minicpmo import DuplexCapability, DuplexSettings, MiniCPMO, ModelOptions
from duplex_model.minicpmo.loading import rounding_costs
from duplex_model.resources import ASSETS
from duplex_model.speech.media import read_audio
from tests.model.minicpmo.duplex.scenarios import relative_error
from tests.paths import TINY


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
async def test_the_streamed_logits_are_those_of_a_served_call(device):
    options = ModelOptions(str(TINY), device, speech=False, max_calls=1, precision="fp32", quantize="int4", trace=True)
    question, model = read_audio(ASSETS / "default_voice.wav")[:48_000], MiniCPMO.load(options)
    served = []
    with DuplexCapability(model, DuplexSettings(seed=0), steer=lambda *_: model.vocabulary.listen) as call:
        await call.prepare(voice=None)
        for second in np.split(question, 3):
            await call.prefill(second)
            served += (await call.generate()).trace["prefill_logits"]
    streamed = rounding_costs._scripted_logits(options, TINY, question)
    assert len(streamed) > 100
    assert relative_error(streamed[:3], torch.stack(served).cpu()) < 1e-3
