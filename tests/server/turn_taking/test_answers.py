"""Short speech over a reply is an answer, a backchannel or a warning. Nothing else may become of it."""

from dataclasses import replace

import pytest

from duplex_model.engine import Interrupt, ReplyChunk, Respond
from duplex_model.speech.media import read_audio
from duplex_model.speech.partial_transcript import PartialTranscript
from tests.clock import simulated
from tests.paths import DATA
from tests.server.fakes import FakeConversation, FakeEngine, unit_with
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.server.phone import STORY, VOICE, Phone, storyteller
from tests.server.protocols.golden import openai, openbmb
from tests.server.protocols.golden.harness import Scene, cpu_engine

YES = read_audio(DATA / "questions" / "yes.flac")
OFFER = "It is free. Shall I book it for you now?"  # a word takes 0.3 s, so the question is from 0.9 to 3 s
RUNS_ON = f"{OFFER} I can also look for another day. Many are free. Most are cheap."
LONG = "It is free. Would you like the window seat, or one by the door?"
CHINESE = "我 找 到 了\u3002 要 我 现 在 帮 您 订 吗\uff1f 我 也 可 以 看 看 别 的 日 子\u3002"


class Unsure(ScriptedRecogniser):
    """Its partial transcript is `guess`, with a probability of 0.3."""

    def __init__(self, guess, text):
        self.guess, self.text = guess, text

    def transcribe_partial(self, samples, language):
        words = ((self.guess, 0.3),) if self.guess else ()
        return PartialTranscript(words, words)


async def saying_yes(story, at_s, recogniser="yes", *, delay_s=0.1, buffer_ms=None, **config):
    """Returns once the caller has begun to speak, `at_s` into the reply."""
    engine, chat = storyteller()
    chat.answer = story
    engine.info = replace(engine.info, playback_buffer_ms=buffer_ms or engine.info.playback_buffer_ms)
    recogniser = ScriptedRecogniser(recogniser) if isinstance(recogniser, str) else recogniser
    caller = await Phone(engine, SpeechModels(recogniser, delay_s)).dial({"playback": True}, **config)
    caller.chat = chat
    caller.type("go")
    while not caller.speech:
        await caller.stay(0.04)
    await caller.stay(at_s)
    await caller.stay(0.04, YES)
    return caller


async def remembered(caller, after_s=4):
    await caller.stay(after_s)
    await caller.hang_up()
    return [message.text for message in caller.chat.requests[-1]][2:]


def warnings(caller):
    return [event["code"] for event in caller.of("session.warning")]


@pytest.mark.parametrize(
    ("story", "at_s", "words"),
    [(OFFER, 2, word) for word in ("yes", "mm-hm", "no", "Anna")] + [(LONG, 1.7, "sure"), (OFFER, 1.1, "okay")],
)
@simulated
async def test_an_answer_lets_its_question_finish_and_gets_a_reply(story, at_s, words):
    caller = await saying_yes(story, at_s, words)
    assert await remembered(caller) == [story, "speech"]
    assert (caller.steering, caller.played_ms(1)) == (["duck", "unduck"], 300 * len(story.split()))


@pytest.mark.parametrize(("story", "at_s", "asked"), [(RUNS_ON, 2, OFFER), (CHINESE, 2.6, CHINESE[:25])])
@simulated
async def test_a_reply_that_runs_on_stops_at_the_end_of_the_answered_question(story, at_s, asked):
    caller = await saying_yes(story, at_s)
    assert await remembered(caller) == [asked, "speech"]
    assert caller.played_ms(1) == pytest.approx(300 * len(asked.split()), abs=150)


@simulated
async def test_an_answer_just_after_the_question_stops_the_reply():
    heard, answer = await remembered(await saying_yes(RUNS_ON, 3.3))
    assert (heard.startswith(OFFER), "Many" in heard, answer) == (True, False, "speech")


@simulated
async def test_a_command_does_not_wait_for_the_question():
    heard, _ = await remembered(await saying_yes(OFFER, 1.3, "stop"))
    assert len(heard) < len(OFFER)


@pytest.mark.parametrize(
    ("story", "at_s", "recogniser", "config"),
    [
        (OFFER.replace("?", "."), 2, "yes", {}),
        (RUNS_ON, 0.2, "yes", {}),
        (RUNS_ON, 5.3, "yes", {}),
        (OFFER, 2, "", {}),
        (OFFER, 2, Unsure("uh", ""), {}),
        (STORY, 1, Unsure("this", "Yes."), {}),
        (LONG, 1.7, "yes", {"max_turn_tokens": 12, "end_of_turn_ms": 200}),
    ],
    ids=["statement", "before", "long after", "noise", "cough", "misheard", "no question in the end"],
)
@simulated
async def test_other_short_speech_is_still_a_backchannel(story, at_s, recogniser, config):
    caller = await saying_yes(story, at_s, recogniser, **config)
    assert await remembered(caller, 8 - at_s) == []
    assert (caller.steering, len(caller.replies), warnings(caller)) == (["duck", "unduck"], 1, [])


@pytest.mark.parametrize(
    ("story", "recogniser", "delay_s"),
    [
        (STORY, Unsure("tree", "Three."), 0.1),
        (OFFER, Unsure("yes", "Yes."), 0.1),
        (OFFER, Unsure("", "Seven."), 0.1),
        (STORY, "Paris", 2),
        (STORY, "Paris", 60),
        (RUNS_ON, "yes", 60),
        (RUNS_ON, ScriptedRecogniser(None), 0.1),
        (OFFER, None, 0),
    ],
    ids=["unsure", "unsure answer", "empty", "slow", "stopped", "stopped at a question", "failing", "absent"],
)
@simulated
async def test_words_are_kept_when_the_recogniser_is_unsure_or_late(story, recogniser, delay_s):
    caller = await saying_yes(story, 1.6, recogniser, delay_s=delay_s)
    assert (await remembered(caller, 6))[1:] == ["speech"]
    assert warnings(caller) == []


@pytest.mark.parametrize(
    ("recogniser", "told"),
    [(ScriptedRecogniser("mm-hm"), []), (ScriptedRecogniser(None), ["transcript_lost"]), (None, ["transcript_lost"])],
)
@simulated
async def test_words_that_are_dropped_unrecognised_get_a_warning(recogniser, told):
    caller = await saying_yes(STORY, 1, recogniser, delay_s=0.7)
    assert (await remembered(caller, 7), caller.replies, warnings(caller)) == ([], [STORY], told)


@simulated
async def test_speech_that_began_before_the_reply_played_is_a_turn():
    caller = await saying_yes(STORY, 0, buffer_ms=300)
    assert await remembered(caller, 8) == [STORY, "speech"]


@pytest.mark.parametrize(("words", "turns"), [("Paris", ["speech"]), ("mm-hm", [])])
@simulated
async def test_a_pause_changes_nothing_about_the_words_before_it(words, turns):
    caller = await saying_yes(STORY, 1, words, delay_s=0.5)
    await caller.stay(0.44)
    caller.send("session.pause")
    await caller.wait(3)
    caller.send("session.unpause")
    assert (await remembered(caller, 7))[1:] == turns


@pytest.mark.parametrize(("story", "at_s"), [(OFFER, 1.2), (OFFER, 2), (RUNS_ON, 1.2), (RUNS_ON, 2), (RUNS_ON, 3.2)])
@simulated
async def test_an_openai_client_gets_the_answer_as_one_turn_after_the_question(story, at_s, tmp_path):
    scene, engine = Scene(tmp_path), cpu_engine()
    chat = engine._parts.chat
    chat.answer = story
    scene.serve(engine)
    client = await openai._call(scene, openai._input(**openai._TRANSCRIBE))
    await client.send(openai._item(openai._text("go")))
    await client.send(openai._CREATE)
    while not any(event["type"] == "response.output_audio.delta" for event in client.events):
        await client.silence(0.04)
    await client.silence(at_s)
    await client.say("mm-hmm", 0.32)
    waited_s = at_s + 0.32
    while not any(event["type"] == "input_audio_buffer.speech_started" for event in client.events) and waited_s < 6:
        await client.silence(0.04)
        waited_s += 0.04
    await client.silence(2)
    await scene.finish()
    assert 2.9 <= waited_s <= 4  # the client stops its player at this event
    buffer = [event for event in client.events if event["type"].startswith("input_audio_buffer.")]
    assert [event["type"].split(".")[1] for event in buffer] == ["speech_started", "speech_stopped", "committed"]
    assert buffer[1]["audio_end_ms"] - buffer[0]["audio_start_ms"] < 1400
    transcript = client.latest("conversation.item.input_audio_transcription.completed")
    assert (transcript["transcript"], transcript["item_id"]) == ("mm-hmm", buffer[0]["item_id"])
    heard, answer = (message.text for message in chat.requests[-1][2:])
    assert (heard.startswith(OFFER), answer) == (True, "mm-hmm")


@simulated
async def test_half_duplex_takes_the_answer_too(tmp_path):
    scene, engine = Scene(tmp_path), cpu_engine()
    chat = engine._parts.chat
    chat.answer = RUNS_ON
    scene.serve(engine)
    client = await openbmb._call(scene, "mode=half_duplex", extensions={"playback": True})
    await client.say("two", 0.4)
    await client.silence(2.6)
    await client.say("mm-hmm", 0.32)
    await client.silence(3)
    await scene.finish()
    assert [message.text for message in chat.requests[-1][1:]] == ["two", OFFER, "mm-hmm"]


class Scripted(FakeConversation):
    """A full-duplex model that says the next of its engine's `units` each second, whatever it hears."""

    def _answer(self, level, input_id):
        index, self._units = self._units, self._units + 1
        if index >= len(self._engine.units) or self._interrupted:
            return replace(unit_with(index, ReplyChunk(1), heard_s=self._units), listening=True, reply=None, chunk=None)
        reply, text, last = self._engine.units[index]
        chunk = ReplyChunk(reply, text, VOICE[:24_000], last=last, heard_s=self._units)
        return unit_with(index, chunk, heard_s=self._units)


@pytest.mark.parametrize(
    ("ending", "told", "asks", "cuts"),
    [
        ([(1, " you now?", True)], ["yes"], True, False),
        ([(1, " you now?", False), (1, " I can also", False), (1, " look.", True)], ["yes"], True, True),
        ([(1, " you now?", True), (2, "Good.", True)], ["yes"], False, False),
        ([(1, " you now.", True)], [], False, False),
    ],
    ids=["ends", "runs on", "answers by itself", "statement"],
)
@simulated
async def test_with_a_full_duplex_model_the_question_mark_may_come_later(ending, told, asks, cuts, monkeypatch):
    monkeypatch.setattr("tests.server.fakes.FakeConversation", Scripted)
    engine = FakeEngine()
    engine.info = replace(engine.info, transcripts=False)
    engine.units = [(1, "It is free.", False), (1, " Shall I book", False), (1, " it for", False), *ending]
    caller = Phone(engine, SpeechModels(ScriptedRecogniser("yes")), buffer_s=0.25)
    await caller.dial({"playback": True, "transcripts": True})
    await caller.stay(2.92)
    await caller.stay(5, YES)
    await caller.hang_up()
    received = {type(item) for item in engine.conversations[0].received}
    assert [event["text"] for event in caller.of("input.transcript")] == told
    assert (Respond in received, Interrupt in received) == (asks, cuts)
    assert caller.played_ms(1) == pytest.approx(4000, abs=150)
