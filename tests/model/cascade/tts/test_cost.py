# ruff: noqa: RUF001
"""What any text can cost the voice, and what a call then gets."""

import asyncio
import re
from dataclasses import replace

import numpy as np
import psutil
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from duplex_model.cascade.tts.clauses import ClauseSplitter
from duplex_model.cascade.tts.scripts import readable
from duplex_model.cascade.tts.synthesis import MAX_PHONEMES, Synthesiser
from duplex_model.engine import OUTPUT_RATE, CallOptions, EndOfInput, Notice, ReplyChunk, Text
from duplex_model.messages import ChatRequest, Message, Piece
from duplex_server.telemetry.memory import release_free_memory
from tests.clock import simulate
from tests.model.cascade.stand_ins import stand_in_engine

THAI = "สวัสดีครับ" * 14
SIGNS = "1 " + "≥ " * 100 + "2"


@pytest.fixture(scope="module")
def voice():
    return Synthesiser.load("en_US-ljspeech-medium", threads=1)


class Runs(list):
    """The phonemes of each run. The real phonemiser is kept, and a tone of 50 ms a phoneme replaces the network."""

    def __init__(self, voice, patch, level=0.1):
        self.letters, phonemize = 0, voice._voice.phonemize

        def counted(text):
            self.letters += len(text)
            return phonemize(text)

        def tone(phonemes):
            self.append("".join(phonemes))
            return level * np.sin(np.arange(1102 * len(phonemes), dtype=np.float32))

        patch.setattr(voice._voice, "phonemize", counted)
        patch.setattr(voice._voice, "phonemes_to_ids", list)
        patch.setattr(voice._voice, "phoneme_ids_to_audio", tone)


def pieces_of(voice, text):
    splitter = ClauseSplitter()
    return (piece for clause in splitter.feed(text) + splitter.finish() for piece in voice.pieces(clause))


COSTLY = [*"≥>7w$,.- ก好😀π/@_^½\n", "777 ", "a.b", "WWW", "www.", "word ", "ệ", "𝐛"]


@given(st.lists(st.sampled_from(COSTLY) | st.characters(), min_size=1, max_size=4).map("".join))
@example("≥")
@example("7")
def test_any_text_costs_a_bounded_run_a_step_and_is_linear_in_all(voice, unit):
    text = (unit * 150)[:150]
    with pytest.MonkeyPatch.context() as patch:
        runs, said = Runs(voice, patch, level=0), ""
        patch.setattr(voice, "_sentence", lambda phonemes: runs.append(phonemes) or np.zeros(1, np.float32))
        for steps, piece in enumerate(pieces_of(voice, text), 1):
            assert len(runs) <= steps
            said += piece.text
    assert said == text
    assert all(len(run) <= MAX_PHONEMES for run in runs)
    assert sum(map(len, runs)) <= 40 * len(text)
    assert runs.letters <= 100 * len(text)


@pytest.mark.parametrize(
    ("text", "word", "count"),
    [
        (SIGNS, "lˈiːst", 100),
        (">" * 399 + "x", "ɡɹˈeɪt", 399),  # more words than espeak-ng reads at once
        ("$" + "7" * 150, "sˈɛvən", 150),
        ("w" * 60, "d.?ʌbəlj", 60),
    ],
    ids=["signs", "words", "digits", "letters"],
)
def test_no_word_is_lost_where_a_clause_is_divided(voice, monkeypatch, text, word, count):
    runs = Runs(voice, monkeypatch)
    assert [piece.last for piece in voice.pieces(text)] == [False] * (len(runs) - 1) + [True]
    assert len(re.findall(re.sub("[ˈˌ]", "", word), re.sub("[ˈˌ]", "", " ".join(runs)))) == count


def test_an_ordinary_long_clause_is_one_run_of_the_phonemisers_own_output(voice, monkeypatch):
    text = (
        "The weather in the mountains changes so quickly that nobody who walks there without a warm coat"
        " should expect to come home uncharacteristically comfortable before the evening bells ring."
    )
    expected, runs = voice._voice.phonemize(text), Runs(voice, monkeypatch)
    voice.speak(text)
    assert runs == ["".join(*expected)]


def test_the_memory_of_the_longest_run_comes_back(voice):
    def resident():
        release_free_memory()  # as the engine does. Earlier tests leave holes, which malloc fills and keeps
        return psutil.Process().memory_info().rss

    voice.speak("One short clause comes first")
    before = resident()
    assert len(voice._sentence(voice._voice.phonemize("is at least " * 30)[0][:MAX_PHONEMES])) > 10 * OUTPUT_RATE
    assert resident() - before < 60 << 20


@pytest.mark.parametrize(
    ("text", "language", "kept", "scripts"),
    [
        ("Say สวัสดี or 你好, 5 times", "en", "Say   or  , 5 times", ["Thai", "CJK"]),
        ("Привет, Ann", "en", " , Ann", ["Cyrillic"]),
        ("Привет, Ann", "ru", "Привет, Ann", []),
        ("你好，Ann。", "zh", "你好，Ann。", []),
        ("人々はコーヒー", "ja", "人々はコーヒー", []),
        ("नमस्ते", "hi", "नमस्ते", []),
        ("π r², 5 µm, ½, ٣, 1º, Łódź, café", "en", "π r², 5 µm, ½, ٣, 1º, Łódź, café", []),
        ("καλημέρα", "en", " ", ["Greek"]),
        ("Nguyễn, ＡＢ, 𝐛𝐨𝐥𝐝, Ⅻ", "en", "Nguyen, AB, bold, XII", []),
        ("Nguyễn", "vi", "Nguyễn", []),
    ],
)
def test_a_voice_reads_latin_and_its_own_script(text, language, kept, scripts):
    assert readable(text, language) == (kept, scripts)


def engine_that_says(text, voice):
    engine, _, _ = stand_in_engine(text, word_s=0)
    engine._parts = replace(engine._parts, speak=voice.pieces)
    return engine


async def call(engine):
    conversation = await engine.open(CallOptions())

    async def send():
        await conversation.send(Text("one"))
        await asyncio.sleep(600)
        await conversation.send(EndOfInput())

    sending = asyncio.create_task(send())
    async for output in conversation.outputs():
        yield output
    await asyncio.gather(sending, engine.close())


def chat(engine):
    return engine.chat(ChatRequest((Message("user", "one"),), {"generate_audio": True}))


@pytest.mark.parametrize("ask", [call, chat])
@pytest.mark.parametrize(
    ("text", "level", "codes", "spoken"),
    [
        (THAI, 0.1, ["unreadable_text"], []),
        (f"Say {THAI[:6]} now. Then {THAI[:6]}!", 0.1, ["unreadable_text"], ["sˈeɪ nˈaʊ.", "ðˈɛn!"]),
        ("Yes. Yes.", np.nan, ["speech_failed"], ["jˈɛs.", "jˈɛs."]),
        ("Yes.", 0.1, [], ["jˈɛs."]),
    ],
    ids=["unreadable", "mixed", "not finite", "plain"],
)
def test_what_is_not_spoken_keeps_its_text_and_gets_one_warning(voice, monkeypatch, ask, text, level, codes, spoken):
    async def run():
        return [output async for output in ask(engine_that_says(text, voice))]

    runs, outputs = Runs(voice, monkeypatch, level), simulate(run())
    pieces = [output for output in outputs if isinstance(output, Piece | ReplyChunk)]
    assert [output.code for output in outputs if isinstance(output, Notice)] == codes
    assert ("".join(piece.text for piece in pieces), runs) == (text, spoken)
    assert all(piece.audio is None or np.isfinite(piece.audio).all() for piece in pieces)


def test_a_long_reply_is_synthesised_only_a_minute_ahead_of_its_playback(voice, monkeypatch):
    async def run():
        said, sent_s, leads_s = "", 0, []
        async for chunk in call(engine_that_says(text, voice)):
            if isinstance(chunk, ReplyChunk) and chunk.audio is not None:
                said, sent_s = said + chunk.text, sent_s + len(chunk.audio) / OUTPUT_RATE
                leads_s.append(sum(map(len, runs)) / 20 - sent_s)
        return said, sent_s, max(leads_s)

    text, runs = "1" + "≥" * 200, Runs(voice, monkeypatch)
    said, sent_s, lead_s = simulate(run())
    assert (said, sent_s > 120, 50 < lead_s < 70) == (text, True, True)


def test_a_chats_speech_has_an_end_and_its_text_stays_whole(voice, monkeypatch):
    async def run():
        return [output async for output in chat(engine_that_says(text, voice))]

    monkeypatch.setattr("duplex_model.cascade.chat._MAX_SPEECH_S", 20)
    text, runs = "1" + "≥" * 900, Runs(voice, monkeypatch)
    outputs = simulate(run())
    assert [output.code for output in outputs if isinstance(output, Notice)] == ["speech_cut"]
    assert "".join(output.text for output in outputs if isinstance(output, Piece)) == text
    assert 18 < sum(map(len, runs)) / 20 < 26
