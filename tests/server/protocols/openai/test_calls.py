"""Whole calls on the CPU engine's stand-ins and the real voice detector, in simulated time."""

import asyncio
import json
from contextlib import asynccontextmanager

import numpy as np
import soxr

from duplex_model.speech.turns import FRAME_MS, MARGIN_FRAMES
from duplex_server import limits
from duplex_server.media.audio_codecs import A_LAW, MU_LAW
from duplex_server.protocols.openai.protocol import OpenAIProtocol
from tests.clock import simulated
from tests.server.in_process import InProcess, ScriptedRecogniser, SpeechModels
from tests.server.phone import QUESTION, STORY, Wire, storyteller
from tests.server.protocols.openai.record import Record, audio_input, b64, message, pcm, words_of

STORY_S = 0.3 * len(STORY.split())


class Caller(Record):
    def __init__(self):
        super().__init__()
        self.wire = Wire(self.add, 0.01)

    def send(self, kind, **fields):
        self.wire.put(json.dumps({"type": kind} | fields))

    async def stay(self, seconds, saying=QUESTION[:0], rate=24_000, encode=pcm):
        sound = soxr.resample(np.pad(saying, (0, round(16_000 * seconds) - len(saying))), 16_000, rate).clip(-1, 1)
        for piece in np.split(sound, round(seconds / 0.1)):
            self.send("input_audio_buffer.append", audio=b64(encode(piece)))
            await asyncio.sleep(0.1)

    async def ask(self, text, seconds):
        self.send("conversation.item.create", item=message(text))
        self.send("response.create")
        await asyncio.sleep(seconds)


@asynccontextmanager
async def call(session, overlap="Wait, stop that."):
    caller = Caller()
    engine, caller.chat = storyteller()
    sessions = InProcess(engine, SpeechModels(ScriptedRecogniser(overlap))).sessions
    serving = asyncio.create_task(sessions.connect(caller.wire, OpenAIProtocol({"model": "any"})))
    caller.send("session.update", session=session)
    yield caller
    caller.wire.reset()
    await serving
    assert (caller.errors, caller.warnings) == ([], [])


@simulated
async def test_a_telephone_call_receives_one_law_and_sends_the_other():
    session = audio_input(format={"type": "audio/pcmu"}, transcription={})
    session["audio"]["output"] = {"format": {"type": "audio/pcma"}}
    async with call(session) as caller:
        await caller.stay(4, np.pad(QUESTION, (16_000, 0)), 8000, MU_LAW.encode)
        await asyncio.sleep(STORY_S)
    (started,), (stopped,) = (caller.of(f"input_audio_buffer.speech_{end}") for end in ("started", "stopped"))
    assert abs(started["audio_start_ms"] + MARGIN_FRAMES * FRAME_MS - 1000) <= 100  # the start has a margin before it
    assert 2200 <= stopped["audio_end_ms"] <= 3300
    (response,) = caller.responses
    assert (caller.transcripts, response["status"], words_of(response)) == (["speech"], "completed", STORY)
    sound = A_LAW.decode(caller.sound(response))
    assert len(sound) == round(8000 * STORY_S)
    assert 0.01 < sound.std() < 0.3


@simulated
async def test_speech_over_a_reply_is_reported_first_and_the_model_remembers_what_the_client_says_was_heard():
    async with call({}) as caller:
        await caller.ask("Tell a story.", 0.1)
        await caller.stay(3)
        await caller.stay(1.6, QUESTION)
        (cut,) = caller.responses
        item = {"item_id": cut["output"][0]["id"]}
        caller.send("conversation.item.truncate", **item, content_index=0, audio_end_ms=900)
        await caller.stay(1)
        await asyncio.sleep(8)
        caller.send("conversation.item.retrieve", **item)
        await asyncio.sleep(0.1)
    assert cut["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    assert caller.kinds.index("input_audio_buffer.speech_started") < caller.kinds.index("response.done")
    kept = caller.events[-1]["item"]["content"][0]["transcript"]
    assert kept in ("First we", "First we count")
    remembered = caller.chat.requests[-1][-2].text
    assert remembered.startswith(kept)
    assert "little" not in remembered
    assert words_of(caller.responses[1]) == STORY


@simulated
async def test_a_truncation_for_speech_that_began_with_the_reply_is_put_down_to_that_speech():
    async with call({}) as caller:
        caller.send("conversation.item.create", item=message("Tell a story."))
        caller.send("response.create")
        while not caller.of("response.output_audio.delta"):  # noqa: ASYNC110 (the time is simulated)
            await asyncio.sleep(0.001)
        caller.send("input_audio_buffer.append", audio=b64(pcm(soxr.resample(QUESTION[:4000], 16_000, 24_000))))
        await asyncio.sleep(0.05)
        assert (len(caller.of("input_audio_buffer.speech_started")), caller.responses) == (1, [])
        item = caller.of("response.output_audio.delta")[0]["item_id"]
        caller.send("conversation.item.truncate", item_id=item, content_index=0, audio_end_ms=10)
        await asyncio.sleep(0.1)
    assert caller.responses[0]["status_details"] == {"type": "cancelled", "reason": "turn_detected"}


@simulated
async def test_a_backchannel_is_not_reported_as_speech_and_the_reply_goes_on():
    async with call({}, overlap="Mm-hm.") as caller:
        await caller.ask("Tell a story.", 0.1)
        await caller.stay(2)
        await caller.stay(2, QUESTION[:6000])
        await asyncio.sleep(8)
    assert [words_of(response) for response in caller.responses] == [STORY]
    assert not caller.of("input_audio_buffer.speech_started")


@simulated
async def test_speech_does_not_interrupt_when_the_session_says_so():
    async with call(audio_input(turn_detection={"type": "server_vad", "interrupt_response": False})) as caller:
        await caller.ask("Tell a story.", 0.1)
        await caller.stay(2)
        await caller.stay(3, QUESTION)
        await asyncio.sleep(12)
    assert [response["status"] for response in caller.responses] == ["completed"] * 2


@simulated
async def test_manual_turns_are_transcribed_at_a_commit_and_answered_only_when_asked():
    async with call(audio_input(turn_detection=None, transcription={})) as caller:
        await caller.stay(4, QUESTION)
        assert caller.kinds == ["session.created", "session.updated"]
        caller.send("input_audio_buffer.commit")
        await asyncio.sleep(5)
        assert (caller.transcripts, caller.of("response.created")) == (["speech"], [])
        caller.send("response.create")
        await asyncio.sleep(8)
    assert [words_of(response) for response in caller.responses] == [STORY]
    assert len(caller.of("input_audio_buffer.committed")) == len(caller.transcripts) == 1


@simulated
async def test_a_detected_turn_waits_for_a_request_when_the_session_says_so():
    async with call(audio_input(turn_detection={"type": "semantic_vad", "create_response": False})) as caller:
        await caller.stay(5, QUESTION)
        assert (len(caller.of("input_audio_buffer.committed")), caller.of("response.created")) == (1, [])
        caller.send("response.create")
        await caller.stay(1)
        await asyncio.sleep(8)
    assert [words_of(response) for response in caller.responses] == [STORY]


@simulated
async def test_a_recording_sent_at_once_with_a_commit_and_a_request_gets_one_item_and_one_response():
    async with call(audio_input(transcription={})) as caller:
        caller.send("input_audio_buffer.append", audio=b64(pcm(soxr.resample(QUESTION, 16_000, 24_000).clip(-1, 1))))
        caller.send("input_audio_buffer.commit")
        caller.send("response.create")
        await asyncio.sleep(20)
    assert [words_of(response) for response in caller.responses] == [STORY]
    assert len(caller.of("input_audio_buffer.committed")) == len(caller.transcripts) == 1


@simulated
async def test_a_request_straight_after_a_cancel_is_answered_whenever_the_cancel_comes():
    for delay_s in (0, 0.1, 2):
        async with call({}) as caller:
            await caller.ask("Tell a story.", delay_s)
            caller.send("response.cancel")
            await caller.ask("Tell another.", 10)
        assert [response["status"] for response in caller.responses] == ["cancelled", "completed"]
        assert words_of(caller.responses[1]) == STORY


@simulated
async def test_a_text_session_may_idle_before_its_first_input_and_accepts_new_instructions():
    async with call({"output_modalities": ["text"], "instructions": "Be brief."}) as caller:
        await asyncio.sleep(2 * limits.START_TIMEOUT_S)
        await caller.ask("One.", 2)
        caller.send("session.update", session={"instructions": "Be kind."})
        await caller.ask("Two.", 2)
    assert [response["output"][0]["content"] for response in caller.responses] == [
        [{"type": "output_text", "text": STORY}]
    ] * 2
    last = [each.text for each in caller.chat.requests[-1]]
    assert "Be kind." in last[0]
    assert last[-3:] == ["One.", STORY, "Two."]


@simulated
async def test_a_request_with_nothing_to_answer_puts_no_words_in_the_callers_mouth():
    async with call({"output_modalities": ["text"]}) as caller:
        for _ in range(2):
            caller.send("response.create")
            await asyncio.sleep(2)
    assert [request[-1].text for request in caller.chat.requests] == ["[no speech]"] * 2
    assert [words_of(response) for response in caller.responses] == [STORY] * 2
