import asyncio
import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import soxr

from duplex_model import hub
from duplex_model.cascade.tts.synthesis import Synthesiser
from duplex_model.engine import EngineInfo
from duplex_model.errors import StartupError
from duplex_server.turn_taking.ears import Ears, open_ears
from duplex_server.turn_taking.listener import Abilities, EarOptions, Listener, Sound
from duplex_server.turn_taking.words import interrupts

ENGINE = EngineInfo("any", 1, vision=False, speech=True, voice_cloning=False)


SILENCE = Sound(bytes(4 * 512), None, 0, b"", True)


async def test_the_real_recogniser_tells_commands_from_backchannels():
    cut, voice = [], Synthesiser.load("en_US-john-medium", 1)
    async with open_ears(EarOptions(), ENGINE) as ears:
        assert ears.describe(ENGINE) == replace(ENGINE, transcripts=True, details={"recogniser": "whisper-base"})
        for text in ["Stop.", "Yeah.", "Wait.", "I see.", "Can you say that again?", "Okay."]:
            sound = np.pad(soxr.resample(voice.speak(text), 24_000, 16_000), (3200, 0))[:11_200]
            cut += [text] * interrupts(await ears.glimpse(sound, None), "normal", finished=False)
    assert cut == ["Stop.", "Wait.", "Can you say that again?"]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_listener_that_fails_dies_or_is_stuck_costs_no_call_and_comes_back(fault, monkeypatch):
    async with open_ears(EarOptions(recognise=False), ENGINE) as ears:
        assert await ears.hear(0, SILENCE._replace(samples=b"odd")) is None
        assert (await ears.hear(0, SILENCE)).probabilities[0] < 0.1
        worker = ears._microphones[0]
        worker._process._process.send_signal(fault)
        with monkeypatch.context() as patch:
            patch.setattr("duplex_server.turn_taking.ears._STUCK_S", 0.1)
            assert [await ears.hear(0, SILENCE) for _ in range(2)] == [None, None]
        await worker.ready.wait()
        assert (await ears.hear(0, SILENCE)).probabilities[0] < 0.1


async def test_a_recogniser_that_cannot_load_is_named(tmp_path):
    with pytest.raises(StartupError, match="cannot be used to recognise"):
        async with open_ears(EarOptions(str(tmp_path)), ENGINE):
            pass


async def test_listeners_share_the_work_and_refuse_what_they_have_no_place_for():
    class Stuck:
        async def ask(self, method, *arguments):
            return method == "hear" or await release.wait()

    release, ears = asyncio.Event(), Ears([Stuck(), Stuck()])
    asked = [asyncio.create_task(ask(None, None)) for ask in (ears.glimpse, ears.transcribe) for _ in range(20)]
    await asyncio.sleep(0)
    assert await ears.hear(0, SILENCE)
    release.set()
    assert await asyncio.gather(*asked) == [True] * 4 + [None] * 16 + [True] * 16 + [None] * 4
    assert await ears.glimpse(None, None)


@pytest.mark.parametrize(
    ("missing", "parts"),
    [("pywebrtc_audio", (False, True)), ("silero_vad", (True, False)), ("ctranslate2", (True, True))],
)
def test_what_is_not_installed_is_done_without_and_named(missing, parts, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, missing, None)
    listener = Listener.load(EarOptions(recognise=missing != "pywebrtc_audio"), ENGINE)
    assert listener.abilities() == Abilities(cancels_echo=parts[0], detects=parts[1])
    assert missing.replace("_", "-") in caplog.text


def test_a_recogniser_that_cannot_be_had_stops_the_start_only_if_it_was_asked_for(monkeypatch, caplog):
    def offline(model, *_):
        raise StartupError(f"Could not download {model}.", "Check the network.")

    monkeypatch.setattr(hub, "converted", offline)
    assert not Listener.load(EarOptions(), ENGINE).abilities().recogniser
    assert "length alone" in caplog.text
    with pytest.raises(StartupError, match="some/whisper"):
        Listener.load(EarOptions("some/whisper"), ENGINE)
