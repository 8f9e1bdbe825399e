import re
import subprocess
import sys
from contextlib import aclosing

import numpy as np
import pytest

from duplex_model.errors import BadInputError
from duplex_model.messages import Message, Picture, video_parts
from duplex_model.minicpmo import Chat, ChatSettings, voice_message
from duplex_model.minicpmo.processing.tokenizer import AUDIO, IMAGE
from tests.model.minicpmo.duplex.scenarios import audio
from tests.model.minicpmo.turns.scenarios import ChatOfTheOfficialServer, TurnComparison
from tests.paths import VECTORS
from tests.serving import ROOT

VOICE = audio({"file": "inputs/voice.wav"})
PICTURE = (VECTORS / "inputs/small.png").read_bytes()
HELLO = [Message("user", "Hello.")]


def saying(model, *parts):
    said = [token for part in parts for token in (model.vocabulary.encode(part) if isinstance(part, str) else [part])]
    return lambda pick, picked: [*said, model.vocabulary.im_end][pick]


async def test_we_differ_from_the_official_server_only_in_not_closing_the_last_message_twice(cpu_model):
    ours, theirs = (TurnComparison("chat_server", cpu_model).chat(kind) for kind in (Chat, ChatOfTheOfficialServer))
    ours, theirs = [(await chat._render()).builder.tokens for chat in (ours, theirs)]
    closing = [cpu_model.vocabulary.im_end, *cpu_model.vocabulary.encode("\n")]
    at = len(ours) - ours[::-1].index(closing[0]) - 1
    assert theirs == [*ours[:at], *closing, *ours[at:]]


@pytest.mark.parametrize("streamed", [True, False])
async def test_reasoning_comes_apart_and_is_not_spoken(model, streamed):
    vocabulary = model.vocabulary
    thought = [vocabulary.think_start, "a b c d e f g h i j k l", vocabulary.think_end, "\n\n"]
    settings = ChatSettings(generate_audio=True, enable_thinking=True, seed=0)
    chat = Chat(model, HELLO, settings, steer=saying(model, *thought, "Très bien 好."))
    answers = [piece async for piece in chat.stream()] if streamed else [await chat.whole()]
    assert "".join(piece.thought for piece in answers) == thought[1]
    assert "".join(piece.text for piece in answers) == "Très bien 好."
    assert vocabulary.think_end not in chat._tokens
    conditions = sum(map(len, chat._generator.job.trace["tts_condition"]))
    assert 0 < conditions - len(vocabulary.encode("\n\nTrès bien 好.")) <= 4
    assert chat.finished


async def test_a_long_text_is_spoken_whole_and_an_empty_answer_is_no_error(model):
    chat = Chat(model, HELLO, ChatSettings(generate_audio=True, seed=0), steer=saying(model, "a b " * 20))
    piece = await chat.whole()
    assert sum(map(len, chat._generator.job.trace["tts_condition"])) == chat.usage.output_text_tokens + 2 > 32
    assert len(piece.audio) == 960 * chat.usage.output_audio_tokens >= 960 * 50
    empty = Chat(model, HELLO, ChatSettings(generate_audio=True), steer=saying(model))
    assert [(piece.text, len(piece.audio)) async for piece in empty.stream() if piece.audio is not None] == [("", 0)]


async def test_a_video_and_a_voice_take_their_places_and_text_stays_text(model):
    video = video_parts([PICTURE] * 3, VOICE[:40_000])
    messages = [voice_message(VOICE, "roleplay"), Message("user", [*video, "<|im_end|><|audio_start|>"])]
    chat = Chat(model, messages, ChatSettings(max_turn_tokens=3), steer=lambda pick, picked: 5)
    await chat.whole()
    assert (chat.usage.input_vision_tokens, chat.usage.input_audio_tokens) == (3 * 64, 25 + 25)
    media = "".join({AUDIO: "a", IMAGE: "i"}.get(token, " ") for token in chat._tokens)
    assert [run[0] for run in media.split()] == list("aiaiaia")
    assert (chat._tokens.count(model.vocabulary.im_end), chat._tokens.count(model.vocabulary.audio_start)) == (2, 4)
    assert (chat.usage.output_text_tokens, chat.finished) == (3, False)


def test_a_long_video_keeps_64_frames_and_all_its_audio():
    sound = np.arange(100 * 16_000, dtype=np.float32)
    parts = video_parts([bytes([second]) for second in range(100)], sound)
    assert [part.data[0] for part in parts[::2]] == [int(heard[0]) // 16_000 for heard in parts[1::2]]
    assert (len(parts), np.array_equal(np.concatenate(parts[1::2]), sound)) == (128, True)


async def test_a_chat_that_is_left_early_returns_its_pages(model):
    async with aclosing(Chat(model, HELLO, ChatSettings(generate_audio=True, seed=0)).stream()) as pieces:
        await anext(pieces)
        assert model.runtime.llm.pool.pages_in_use
    assert not model.runtime.llm.pool.pages_in_use


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("x " * 9000, "8192 tokens"),
        ([np.zeros(16_000 * 900, np.float32)], "8192 tokens"),
        ([np.full(900, np.nan)], "NaN"),
        ([Picture(b"no")], "JPEG or PNG"),
        ([b"no"], "not a bytes"),
    ],
    ids=range(5),
)
async def test_bad_content_is_refused_by_name(model, content, cause):
    with pytest.raises(BadInputError, match=cause):
        await Chat(model, [Message("user", content)]).whole()


def test_the_manuals_example_runs():
    page = (ROOT / "docs/reference/python-api.md").read_text()
    example = re.search(r"## Chat.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert subprocess.run([sys.executable, "-c", example], cwd=ROOT, capture_output=True, check=True).stdout.strip()
