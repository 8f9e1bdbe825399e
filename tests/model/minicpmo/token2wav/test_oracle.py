import asyncio

import numpy as np

from duplex_model.minicpmo.loading.reference import Reference, ReferenceTurn
from duplex_model.minicpmo.runtime.token2wav import Prime, Token2WavStage, Vocode
from tests.model.minicpmo.token2wav.harness import Driver, build, error, random_calls, random_voice
from tests.model.minicpmo.token2wav.small import gaussian

STEPS = 3
# By the length of the voice. Under 50 codes, the cut of the encoder's cache repeats keys.
TURNS = {
    25: random_calls(28, 28, 8, 28, 17, 28, 3),
    37: random_calls(9, 28, 28, 28, 7, 28),
    49: random_calls(28, 28, 28, 12, 4),
    50: random_calls(28, 27, 28, 28),
    64: random_calls(3),
    65: random_calls(28),
    150: random_calls(7, 1),
    250: random_calls(28, 28, 28, 20, 3),
}


async def test_a_mixed_batch_agrees_with_the_reference_streaming_each_turn_alone(small, small_folder):
    noise = gaussian("noise", (80, 1000))
    model = build(*small, "cpu", steps=STEPS, noise=noise, vocoder_noise=False)
    driver = Driver(Token2WavStage(model, None, speakers=8, voices=8, max_batch=8, trace=True))
    turns = await asyncio.gather(*(driver.turn(random_voice(codes), calls) for codes, calls in TURNS.items()))

    assert driver.largest_batch >= 4
    assert any({type(request) for request in batch} == {Prime, Vocode} for batch in driver.batches)
    oracle = Reference(small_folder, STEPS, noise)
    for (voice, calls), results in zip(TURNS.items(), turns, strict=True):
        reference = ReferenceTurn(oracle, random_voice(voice))
        for index, (call, result) in enumerate(zip(calls, results, strict=True)):
            expected = reference.speak(*call)
            assert error(result.trace.mel, expected["mel"]) < 2e-4, (voice, index)
            assert error(result.trace.f0, expected["f0"]) < 2e-4, (voice, index)
            assert len(result.samples) == len(expected["samples"])
            if len(result.samples):
                assert error(result.samples, expected["samples"]) < 5e-3, (voice, index)

    voiced = np.concatenate([result.trace.f0 for results in turns for result in results]) > 10
    assert 0.1 < voiced.mean() < 0.9
