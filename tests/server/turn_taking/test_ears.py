import asyncio
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest
import soxr

from duplex_model import hub
from duplex_model.cascade.synthesis import Synthesiser
from duplex_model.engine import EngineInfo
from duplex_model.errors import StartupError
from duplex_server.turn_taking.ears import EarOptions, Ears
from duplex_server.turn_taking.words import interrupts

ENGINE = EngineInfo("any", 1, vision=False, speech=True, voice_cloning=False)


async def test_the_real_recogniser_tells_commands_from_backchannels():
    ears, voice = Ears.load(EarOptions(), ENGINE), Synthesiser.load("en_US-john-medium", 1)
    assert ears.describe(ENGINE) == replace(ENGINE, transcripts=True, details={"recogniser": "whisper-base"})
    cut = []
    for text in ["Stop.", "Yeah.", "Wait.", "I see.", "Can you say that again?", "Okay."]:
        sound = np.pad(soxr.resample(voice.speak(text), 24_000, 16_000), (3200, 0))[:11_200]
        cut += [text] * interrupts(await ears.glimpse(sound, None), "normal", finished=False)
    assert cut == ["Stop.", "Wait.", "Can you say that again?"]


async def test_a_recogniser_that_is_stuck_refuses_more_and_holds_up_no_sound():
    class Stuck:
        def glimpse(self, samples, language):
            return release.wait()

        transcribe = glimpse

    release, ears = threading.Event(), Ears(recogniser=Stuck())
    asked = [asyncio.create_task(ask(None, None)) for ask in (ears.glimpse, ears.transcribe) for _ in range(12)]
    try:
        assert await ears.process(lambda: "sound") == "sound"
    finally:
        await asyncio.sleep(0)
        release.set()
    assert await asyncio.gather(*asked) == [True] * 2 + [None] * 10 + [True] * 8 + [None] * 4
    assert await ears.glimpse(None, None)


@pytest.mark.parametrize(
    ("missing", "parts"),
    [("pywebrtc_audio", (False, True)), ("silero_vad", (True, False)), ("ctranslate2", (True, True))],
)
def test_what_is_not_installed_is_done_without_and_named(missing, parts, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, missing, None)
    ears = Ears.load(EarOptions(recognise=missing != "pywebrtc_audio"), ENGINE)
    assert (ears.cancels_echo, ears.activity is not None, ears.recogniser) == (*parts, None)
    assert missing.replace("_", "-") in caplog.text


def test_a_recogniser_that_cannot_be_had_stops_the_start_only_if_it_was_asked_for(monkeypatch, caplog):
    def offline(model, *_):
        raise StartupError(f"Could not download {model}.", "Check the network.")

    monkeypatch.setattr(hub, "converted", offline)
    assert not Ears.load(EarOptions(), ENGINE).describe(ENGINE).transcripts
    assert "length alone" in caplog.text
    with pytest.raises(StartupError, match="some/whisper"):
        Ears.load(EarOptions("some/whisper"), ENGINE)
