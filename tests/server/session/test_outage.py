"""Speech during a network cut, in simulated time."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest

from duplex_model.engine import Audio, Note
from duplex_model.minicpmo import ModelOptions
from duplex_model.minicpmo.engine import MiniCPMOEngine
from duplex_model.synthetic.script import Scripted
from duplex_server import limits
from duplex_server.turn_taking.audio_input import AudioModels
from tests.clock import simulated
from tests.model.cascade import stand_ins
from tests.model.cascade.stand_ins import silence, stand_in_engine
from tests.model.minicpmo.folders import write_small_checkpoint
from tests.server.fakes import FakeEngine
from tests.server.in_process import ScriptedRecogniser, SpeechModels
from tests.server.phone import STORY, Phone


def say(word, seconds):
    """With a ripple, since to the server a constant level is only a microphone's offset."""
    level = stand_ins.say(word, seconds)
    return level + np.resize(np.float32([0.01, -0.01]), len(level))


EXTENSIONS = {"audio": {}, "playback": True, "transcripts": True, "resume": True}
BY_LEVEL = AudioModels(lambda: lambda frame: float(frame.any()))
NUMBER = np.concatenate([say("one", 1), say("two", 1), say("three", 1)])
CUTS = pytest.mark.parametrize("kind", ["closed", "silent", "stalled"])


class KeepingPhone(Phone):
    """Sends again what the server missed. A `stalled` connection comes back by itself, and the others are replaced."""

    def __init__(self, engine, recogniser=None):
        super().__init__(engine, SpeechModels(recogniser, audio=BY_LEVEL), latency_s=0.02, noise=0)
        self.kept = []

    def send(self, kind, **fields):
        super().send(kind, **fields)
        if kind != "session.ack":
            self.kept.append({"type": kind, "seq": self.sent} | fields)

    async def cut(self, kind, seconds, saying=None):
        if kind == "stalled":
            carry, held_up = self.wire._carry, []
            self.wire._carry = lambda *message: held_up.append(message)
            await self.stay(seconds, saying)
            self.wire._carry = carry
            for message in held_up:
                carry(*message)
            return
        self.wire.reset() if kind == "closed" else setattr(self.wire, "dead", True)
        await self.stay(seconds, saying)
        resumed, *_ = await self.redial()
        for message in self.kept[resumed["last_seq"] :]:
            self.wire.put(json.dumps(message))

    @property
    def transcripts(self):
        return [event["text"] for event in self.of("input.transcript")]


async def call(engine, recogniser=None, **config):
    caller = await KeepingPhone(engine, recogniser).dial(EXTENSIONS, **config)
    await caller.stay(1.2)
    return caller


@CUTS
@pytest.mark.parametrize("seconds", [0.5, 1.8, 4, limits.RESUME_TIMEOUT_S - 1])
@pytest.mark.parametrize("begins_s", [0, 1.5, 3.2], ids=["before", "across", "after"])
@simulated
async def test_the_words_on_both_sides_of_a_cut_are_one_turn_with_one_answer(kind, seconds, begins_s):
    caller = await call(stand_in_engine()[0])
    await caller.stay(begins_s, NUMBER)
    await caller.cut(kind, seconds)
    await caller.stay(6)
    await caller.hang_up()
    assert (caller.transcripts, caller.replies) == (["one two three"], ["You said one two three."])
    assert (caller.steering, caller.of("session.warning"), caller.of("error")) == ([], [], [])


@simulated
async def test_all_that_was_said_in_a_long_cut_gets_one_prompt_answer_which_is_not_counted_as_late():
    caller = await call(stand_in_engine(STORY + " {}")[0])
    await caller.cut("closed", 25, np.concatenate([say("one", 1), silence(9), say("two", 1)]))
    back_at = await caller.stay(2)
    assert next(at for at, event in caller.events if event.get("text") and "kind" in event) - back_at < 1
    await caller.stay(9)
    assert caller.replies == [f"{STORY} one two"]
    assert await caller.server.metric("reply_delay_seconds_count") == 0
    await caller.stay(3, say("three", 1))
    assert await caller.server.metric("reply_delay_seconds_count") == 1
    await caller.hang_up()


@CUTS
@pytest.mark.parametrize("spoken_s", [0.3, 4.4], ids=["short", "to the end"])
@simulated
async def test_speech_while_a_reply_stands_still_does_not_cut_it_and_is_answered_next(kind, spoken_s):
    caller = await call(stand_in_engine(STORY + " {}")[0])
    caller.type("go")
    await caller.stay(1)
    await caller.cut(kind, 5.6, np.concatenate([silence(1), say("two", spoken_s)]))
    await caller.stay(14)
    await caller.hang_up()
    assert (caller.steering, caller.replies) == ([], [f"{STORY} go", f"{STORY} two"])


@simulated
async def test_a_backchannel_just_after_a_cut_does_not_take_the_speech_from_the_cut_with_it():
    caller = await call(stand_in_engine(STORY + " {}")[0])
    caller.type("go")
    await caller.stay(1)
    await caller.cut("closed", 3, np.concatenate([silence(1), say("two", 2), silence(0.4), say("", 0.2)]))
    await caller.stay(14)
    await caller.hang_up()
    assert caller.replies == [f"{STORY} go", f"{STORY} two"]


@simulated
async def test_a_reply_that_begins_in_a_short_stall_is_not_cut_by_what_was_said_before_it_arrived():
    caller = await call(stand_in_engine(STORY + " {}", word_s=0.1)[0], ScriptedRecogniser("stop"))
    await caller.stay(1.68, say("one", 1))
    assert caller.replies == []
    await caller.cut("stalled", 1.4, np.concatenate([silence(0.7), say("two", 0.5)]))
    await caller.stay(16)
    await caller.hang_up()
    assert (caller.steering, caller.replies) == ([], [f"{STORY} one", f"{STORY} two"])


@simulated
async def test_a_reply_can_be_interrupted_again_after_a_cut_and_keeps_only_what_was_heard():
    caller = await call(stand_in_engine(STORY)[0])
    caller.type("go")
    await caller.stay(1)
    await caller.cut("silent", 8)
    await caller.stay(0.5)
    await caller.stay(2, say("stop", 1.5))
    await caller.hang_up()
    assert caller.of("response.truncated")[0]["played_ms"] == pytest.approx(caller.played_ms(1), abs=150)


@pytest.mark.parametrize("kind", ["closed", "silent"])
@simulated
async def test_a_fragment_is_not_answered_if_the_caller_never_comes_back(kind):
    engine, _, _ = stand_in_engine()
    caller = await call(engine)
    await caller.stay(1, NUMBER)
    sent = []
    caller.wire.reset() if kind == "closed" else setattr(caller.wire, "dead", True)
    (session,) = caller.sessions._sessions.values()
    session._connection.queue = sent.append
    await caller.wait(limits.RESUME_TIMEOUT_S + 2)
    assert engine.free_calls == 2
    assert not [event for event in sent if getattr(event, "reply", None)]


@simulated
async def test_speech_around_audio_that_the_client_dropped_is_not_answered():
    caller = await call(stand_in_engine()[0])
    await caller.stay(1, say("one", 1))
    caller.send("input.lost")
    await caller.stay(4, say("three", 1))
    assert (caller.transcripts, caller.replies) == ([], [])
    await caller.stay(4, say("two", 1))
    await caller.hang_up()
    assert caller.replies == ["You said two."]


@simulated
async def test_a_client_that_has_only_stopped_its_microphone_is_still_answered():
    caller = await call(stand_in_engine()[0])
    await caller.stay(1, say("one", 1))
    for _ in range(4):
        await caller.wait(1)
        caller.send("session.ack", seq=caller.last_seq)
    await caller.hang_up()
    assert caller.replies == ["You said one."]


def slow_full_duplex():
    """A unit takes 0.55 s, so it is slow to make up for lost time."""
    engine, opens = FakeEngine(), FakeEngine.open
    engine.info = replace(engine.info, whole_units=True, transcripts=False)

    async def slowly(options):
        conversation = await opens(engine, options)
        send, items = conversation.send, asyncio.Queue(200)

        async def work():
            samples = 0
            while not conversation.closed:
                item = await items.get()
                units, samples = divmod(samples + (len(item.samples) if isinstance(item, Audio) else 0), 16_000)
                await asyncio.sleep(0.55 * units)
                await send(item)

        conversation.send, conversation.worker = items.put, asyncio.create_task(work())
        return conversation

    engine.open = slowly
    return engine


@CUTS
@simulated
async def test_full_duplex_gets_all_the_speech_and_catches_up_without_counting_as_overloaded(kind):
    engine = slow_full_duplex()
    caller = await call(engine, ScriptedRecogniser("words"), barge_in=False, speech_s=0)
    await caller.stay(1, NUMBER)
    await caller.cut(kind, 20)
    await caller.stay(10, say("stop", 2))
    (conversation,) = engine.conversations
    heard = np.concatenate([item.samples for item in conversation.received if isinstance(item, Audio)])
    assert heard[heard != 0] == pytest.approx(np.concatenate([NUMBER, say("stop", 2)]))
    assert caller.transcripts == ["words", "words"]
    assert await caller.server.metric("missed_units_total") == 0

    began = await caller.stay(4, say("one", 1))
    assert next(at for at, event in caller.events if at > began and event.get("kind") == "text") - began < 2.5
    caller.send("input.lost")
    await caller.stay(2)
    assert [item.role for item in conversation.received if isinstance(item, Note)] == ["system"]
    await caller.hang_up()


@simulated
async def test_minicpmo_starts_no_reply_to_a_backlog_before_it_has_heard_all_of_it(tmp_path):
    options = ModelOptions(str(write_small_checkpoint(tmp_path)), "cpu", max_calls=1, random_weights=True)
    engine = await MiniCPMOEngine.load(options, Scripted())  # with this seed, it speaks from the third unit
    caller = await KeepingPhone(engine).dial(EXTENSIONS, seed=8, force_listen_count=0, generate_audio=False)
    await caller.stay(0.4)
    await caller.cut("closed", 5, say("one", 5))
    await caller.stay(2)
    await caller.hang_up()
    await engine.close()
    units = [delta["kind"] for delta in caller.of("response.output.delta") if "chunk_index" in delta]
    assert units == ["listen"] * 5 + ["text"] * 2
