import asyncio
import signal
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import soxr

from duplex_model.cascade.tts.synthesis import Synthesiser
from duplex_model.engine import EngineInfo, Recognised, WhisperInfo
from duplex_model.errors import EngineFaultError, StartupError
from duplex_model.fairness import CALLER, Caller
from duplex_model.speech.whisper import Decoded
from duplex_server.coordinator.recognisers import RecogniserPool, open_pool
from duplex_server.ipc import worker as workers
from duplex_server.ipc.worker import Worker
from duplex_server.turn_taking.audio_input import AudioModels
from duplex_server.turn_taking.interruption import WordsOrLength
from tests.clock import simulated
from tests.server.coordinator.hanging import hang_the_second_time
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.serving import until

ENGINE = EngineInfo("any", 1, vision=False, speech=True, voice_cloning=False)
SILENCE = np.zeros(8000, np.float32)


async def test_the_real_recogniser_tells_commands_from_backchannels():
    cut, voice = [], Synthesiser.load("en_US-john-medium", 1)
    async with open_pool(None, None, ENGINE) as pool:
        assert pool.info.name == "whisper-base"
        for text in ["Stop.", "Yeah.", "Wait.", "I see.", "Can you say that again?", "Okay."]:
            audio = np.pad(soxr.resample(voice.speak(text), 24_000, 16_000), (3200, 0))[:11_200]
            words = await pool.transcribe_partial(audio, None)
            cut += [text] * WordsOrLength().interrupts_by_words(words, finished=False)
    assert cut == ["Stop.", "Wait.", "Can you say that again?"]


async def test_a_worker_that_fails_dies_or_is_stuck_costs_no_call_and_comes_back(monkeypatch):
    async with open_pool(None, None, replace(ENGINE, transcripts=True)) as pool:
        (worker,) = pool._workers
        assert await pool.recognise(None, None, True) is None
        for fault in (signal.SIGKILL, signal.SIGSTOP):
            assert await pool.recognise(SILENCE, None, True) == Recognised()
            worker._process._process.send_signal(fault)
            with monkeypatch.context() as patch:
                patch.setattr("duplex_server.coordinator.workers.STUCK_S", 0.1)
                assert [await pool.recognise(SILENCE, None, True) for _ in range(2)] == [None, None]
            await worker.ready.wait()
        assert await pool.recognise(SILENCE, None, True) == Recognised()


async def test_a_recogniser_that_cannot_be_had_stops_the_start_only_if_it_was_asked_for(tmp_path, monkeypatch, caplog):
    with pytest.raises(StartupError, match="cannot be used to recognise"):
        async with open_pool(str(tmp_path), None, ENGINE):
            pass
    for name, value in {"HF_HUB_OFFLINE": 1, "HF_HUB_CACHE": tmp_path, "DUPLEX_CACHE": tmp_path}.items():
        monkeypatch.setenv(name, str(value))
    async with open_pool(None, None, ENGINE) as pool:
        assert pool.info is None
    assert "length alone" in caplog.text


@simulated
async def test_under_load_only_partials_and_transcripts_that_nobody_waits_for_are_dropped():
    pool = RecogniserPool([SpeechModels(ScriptedRecogniser("words"), delay_s=1) for _ in range(2)])
    partials = asyncio.gather(*(pool.transcribe_partial(SILENCE, None) for _ in range(20)))
    recorded = asyncio.gather(*(pool.recognise(SILENCE, None, False) for _ in range(20)))
    awaited = asyncio.gather(*(pool.recognise(SILENCE, None, True) for _ in range(20)))
    await asyncio.sleep(5.5)
    assert pool.wait_s == pytest.approx(5.5)
    assert [each is not None for each in await partials] == [True] * 4 + [False] * 16
    assert (await recorded, await awaited) == ([Recognised("words")] * 10 + [None] * 10, [Recognised("words")] * 20)
    assert (pool.wait_s, bool(await pool.transcribe_partial(SILENCE, None))) == (0, True)


class Broken(SpeechModels):
    calls = 0

    async def call(self, method, *arguments):
        self.calls += 1
        raise EngineFaultError("It failed.")

    async def kill(self):
        self.ready.clear()


@simulated
async def test_a_worker_that_keeps_failing_loses_no_transcript_and_is_taken_out():
    pool = RecogniserPool([broken := Broken(None), SpeechModels(ScriptedRecogniser("words"))])
    assert await asyncio.gather(*(pool.recognise(SILENCE, None, True) for _ in range(20))) == [Recognised("words")] * 20
    assert (broken.calls, pool.ready) == (3, 1)


@simulated
async def test_one_keys_backlog_of_transcripts_does_not_delay_anothers():
    pool, clock = (
        RecogniserPool([SpeechModels(ScriptedRecogniser("words"), delay_s=1)]),
        asyncio.get_running_loop().time,
    )

    async def transcribed_at(caller):
        CALLER.set(caller)
        await pool.recognise(SILENCE, None, True)
        return clock()

    began, callers = clock(), [*(Caller("many", str(number)) for number in range(20)), Caller("one")]
    assert (await asyncio.gather(*map(transcribed_at, callers)))[-1] - began == pytest.approx(2)


async def test_a_worker_that_hangs_while_it_loads_again_is_replaced(tmp_path, monkeypatch, caplog):
    worker = Worker("It", partial(hang_the_second_time, tmp_path))
    await worker.start()
    monkeypatch.setattr(workers, "_RESTART_S", 0)
    monkeypatch.setattr(workers, "_LOAD_S", 3)
    keeping = asyncio.create_task(worker.keep_alive())
    await worker.kill()
    await worker.ready.wait()
    keeping.cancel()
    await worker.kill()
    assert "It did not load within 3 s" in caplog.text


@pytest.mark.parametrize(("missing", "has"), [("pywebrtc_audio", (False, True)), ("silero_vad", (True, False))])
def test_an_audio_library_that_is_not_installed_is_done_without_and_named(missing, has, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    models = AudioModels.load()
    assert (models.cancels_echo, models.new_detector is not None) == has
    assert [missing.replace("_", "-") in warning for warning in models.warnings()] == [True]


async def test_without_the_recognisers_library_there_is_no_pool(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "ctranslate2", None)
    async with open_pool(None, None, ENGINE) as pool:
        assert (pool.info, "ctranslate2" in caplog.text) == (None, True)


class WhisperEngine:
    """Says its word to every request, once it is released."""

    def __init__(self, word):
        self.word, self.callers, self.released = word, [], asyncio.Event()

    async def run_whisper(self, request):
        self.callers.append(CALLER.get())
        await self.released.wait()
        return Decoded([self.word], -0.1, 0.0, [-0.1], [(self.word, -0.1)])


async def test_the_engines_whisper_gets_a_bounded_number_of_jobs_and_is_followed_through_a_restart():
    info, engines = replace(ENGINE, whisper=WhisperInfo("small", ("en",))), [first := WhisperEngine("one")]
    tone = np.sin(np.arange(8000, dtype=np.float32))
    CALLER.set(Caller("key", "call"))
    async with open_pool(None, None, info, lambda: engines[-1]) as pool:
        partials = asyncio.gather(*(pool.transcribe_partial(tone, None) for _ in range(40)))
        recorded = asyncio.gather(*(pool.recognise(tone, None, False) for _ in range(100)))
        await until(lambda: len(first.callers) == 32 + 16)
        first.released.set()
        assert [each and each.words[0][0] for each in await partials] == ["one"] * 32 + [None] * 8
        assert await recorded == [Recognised("one")] * 80 + [None] * 20
        assert set(first.callers) == {Caller("key", "call")}

        engines.append(None)
        assert [await pool.recognise(tone, None, True) for _ in range(4)] == [None] * 4
        engines.append(WhisperEngine("two"))
        engines[-1].released.set()
        assert [await pool.recognise(tone, language, True) for language in ("xx", "en")] == [None, Recognised("two")]
    with pytest.raises(StartupError, match="small has no language 'de'"):
        async with open_pool(None, "de", info):
            pass
