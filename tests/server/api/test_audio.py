"""The routes for speech and transcriptions, through OpenAI's SDK."""

import asyncio
import base64
import io
import json

import httpx
import numpy as np
import openai
import pytest
import soundfile

from duplex_model.engine import Notice, Usage
from duplex_model.errors import EngineFaultError
from duplex_model.messages import Finished, Piece
from duplex_model.speech.media import read_audio
from tests.server.api.api import refusal
from tests.server.in_process import SpeechModels

pytestmark = pytest.mark.asyncio(loop_scope="module")

TONE = (0.3 * np.sin(2 * np.pi * 440 * np.arange(24_000) / 24_000)).astype(np.float32)
SPOKEN = [Piece("one", TONE), Piece("", None), Piece(" two", TONE), Finished(Usage(), True)]
HELLO = {"model": "tts-1", "voice": "alloy", "input": "Hello."}


def wav(seconds):
    soundfile.write(file := io.BytesIO(), np.resize(TONE, round(24_000 * seconds)), 24_000, format="wav")
    return file.getvalue()


@pytest.fixture
def hearing(api):
    class Recogniser:
        def transcribe(self, samples, language):
            return f"{language} {round(len(samples) / 16_000)}"

    api.server.use_models(SpeechModels(Recogniser(), delay_s=0))
    yield api
    api.server.context.recogniser = None


@pytest.mark.parametrize(
    ("kind", "speed"),
    [("mp3", 1), ("opus", 1), ("aac", 1), ("flac", 1), ("wav", 1), ("pcm", 1), ("wav", 4), ("mp3", 0.25)],
)
async def test_speech_comes_in_each_format_and_its_speed_keeps_the_pitch(api, kind, speed):
    api.engine.script = SPOKEN
    data = (await api.sdk.audio.speech.create(**HELLO, response_format=kind, speed=speed)).content
    sound = np.frombuffer(data, "<i2") if kind == "pcm" else read_audio(data, 24_000)
    assert len(sound) / 24_000 == pytest.approx(2 / speed, rel=0.05, abs=0.06)
    assert np.abs(np.fft.rfft(sound, 24_000)).argmax() == pytest.approx(440, abs=3)
    assert api.engine.chats[0].read_aloud == "Hello."


@pytest.mark.parametrize("kind", ["mp3", "opus", "aac", "flac", "wav", "pcm"])
async def test_speech_is_sent_as_it_is_made_and_holds_a_slot_meanwhile(api, kind):
    api.engine.script = [SPOKEN[0], rest := asyncio.Event(), *SPOKEN[1:]]
    async with api.sdk.audio.speech.with_streaming_response.create(**HELLO, response_format=kind) as answer:
        pieces, size = answer.iter_bytes(), 0
        while size < 1000:
            size += len(await anext(pieces))
        assert refusal(await api.http.post("/v1/audio/speech", json=HELLO), 429)["code"] == "server_full"
        rest.set()
        assert [piece async for piece in pieces]


async def test_speech_can_come_as_events_and_ignored_fields_are_warned_of(api):
    api.engine.script, asked = SPOKEN, HELLO | {"response_format": "pcm", "instructions": "Whisper."}
    whole = await api.http.post("/v1/audio/speech", json=asked)
    text = (await api.http.post("/v1/audio/speech", json=asked | {"stream_format": "sse"})).text
    *deltas, done = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    assert b"".join(base64.b64decode(each["audio"]) for each in deltas) == whole.content
    assert (done["type"], whole.headers["duplex-warnings"]) == ("speech.audio.done", done["warnings"][0]["code"])


async def test_speech_that_breaks_off_does_not_look_whole(api):
    api.engine.script = [SPOKEN[0], EngineFaultError("It broke.")]
    with pytest.raises(httpx.TransportError):
        await api.http.post("/v1/audio/speech", json=HELLO)
    api.engine.script = [Notice("unreadable_text", "No Thai."), Piece("ก", TONE[:0]), Finished(Usage(), True)]
    assert "No Thai." in refusal(await api.http.post("/v1/audio/speech", json=HELLO), 400)["message"]


@pytest.mark.parametrize(
    "fields", [{"input": " "}, {"input": "a" * 4097}, {"speed": 5}, {"response_format": "ogg"}, {"voice": "nobody"}]
)
async def test_a_bad_request_for_speech_names_its_field(api, fields):
    assert [refusal(await api.http.post("/v1/audio/speech", json=HELLO | fields), 400)["param"]] == list(fields)


async def test_a_file_is_transcribed_in_each_format(hearing):
    create = hearing.sdk.audio.transcriptions.create
    asked = {"model": "whisper-1", "file": ("a.mp3", wav(2)), "language": "en-GB"}
    answer = await create(**asked, prompt="Names.")
    assert (answer.text, answer.usage.seconds, answer.warnings[0]["code"]) == ("en 2", 2, "unknown_field")
    assert await create(**asked, response_format="text") == "en 2\n"
    verbose = await create(**asked, response_format="verbose_json")
    assert (verbose.text, verbose.duration, verbose.language) == ("en 2", 2, "en")


async def test_a_long_file_is_transcribed_whole_and_can_be_streamed(hearing):
    events = await hearing.sdk.audio.transcriptions.create(model="any", file=wav(60), stream=True)
    *deltas, done = [event async for event in events]
    assert "".join(each.delta for each in deltas) == done.text
    assert (len(deltas), sum(map(int, done.text.split()[1::2]))) == (3, pytest.approx(60, abs=1))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"file": b"not audio"}, "file"),
        ({"file": b""}, "file"),
        ({"file": wav(301)}, "file"),
        ({"language": "xx"}, "language"),
        ({"response_format": "srt"}, "response_format"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_transcription_request_names_its_field(hearing, fields, param):
    with pytest.raises(openai.BadRequestError) as refused:
        await hearing.sdk.audio.transcriptions.create(**{"model": "any", "file": wav(1)} | fields)
    assert refused.value.param == param


@pytest.mark.parametrize(
    ("kind", "body", "status"),
    [
        ("audio/wav", b"RIFF", 415),
        ("multipart/form-data", b"", 400),
        ("multipart/form-data; boundary=b", b"nonsense", 400),
        ("multipart/form-data; boundary=b", b"--b\r\n\r\nx\r\n--b--", 400),
        ("multipart/form-data; boundary=b", b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\nx\r\n' * 999, 400),
    ],
    ids=range(5),
)
async def test_a_damaged_form_is_refused(hearing, kind, body, status):
    refusal(await hearing.http.post("/v1/audio/transcriptions", content=body, headers={"Content-Type": kind}), status)


async def test_a_server_without_a_recogniser_says_so(api):
    assert (
        "no recogniser"
        in refusal(await api.http.post("/v1/audio/transcriptions", files={"file": wav(1)}), 400)["message"]
    )
