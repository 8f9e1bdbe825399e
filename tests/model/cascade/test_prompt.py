import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import pytest

from duplex_model.cascade.context import ChatContext
from duplex_model.cascade.llm import Message, ReplyOptions
from duplex_model.cascade.llm.embedded.decoder import common_length
from duplex_model.cascade.llm.embedded.model import EmbeddedChatModel
from duplex_model.cascade.llm.embedded.template import ChatTemplate
from duplex_model.cascade.models import CascadeSettings
from duplex_model.cascade.options import DEFAULT_LLM
from duplex_model.cascade.prompt import prompt_for
from duplex_model.context_window import ContextWindow
from duplex_model.engine import Instruct, Respond
from duplex_model.history import Item

NOW, MINUTE = datetime(2029, 6, 14, 21, 58, tzinfo=timezone(timedelta(hours=-4), "EDT")), timedelta(minutes=1)
TOLD = "It is Thursday, June 14, 2029. The time is 9:58 PM EDT."
PROMPT = prompt_for(None, embedded=True, clock=lambda: NOW)
OPENING = PROMPT.opening


@pytest.fixture(scope="module")
def model():
    with ThreadPoolExecutor(1) as worker:
        yield EmbeddedChatModel.load(DEFAULT_LLM, 1024, 2, worker, OPENING)


def request(prompt, *turns):
    """The messages that ask for a reply to `turns`, which start with the user's."""
    history = [Item(str(place), ("user", "assistant")[place % 2], text) for place, text in enumerate(turns)]
    context = ChatContext(prompt, lambda message: 1, 1000, Instruct(None))
    return context.request(ContextWindow(), history, Respond()).messages


async def answers(model, *said, system_prompt=None):
    """A minute passes with each turn."""
    now, chat, turns = NOW, model.open(), []
    prompt = prompt_for(system_prompt, embedded=True, clock=lambda: now)
    for text in said:
        pieces = chat.reply(request(prompt, *turns, text), ReplyOptions(160, CascadeSettings().temperature, seed=0))
        turns += [text, "".join([piece async for piece in pieces])]
        now += MINUTE
    return turns[1::2]


async def test_the_model_tells_the_date_and_the_time_as_it_passes(model):
    first, date, later = await answers(model, "What time is it?", "What is today's date?", "What time is it now?")
    assert "9:58" in first
    assert "June 14" in date
    assert "10:00" in later


async def test_the_time_does_not_make_the_model_forget_a_name(model):
    said = "Hello, my name is Margaret.", "What color is grass?", "What is my name?"
    assert not any(TOLD in message.text for text in said for message in request(PROMPT, text))
    assert "Margaret" in (await answers(model, *said))[-1]


async def test_the_model_greets_when_it_is_asked_to_speak_first(model):
    pieces = model.open().reply(request(PROMPT), ReplyOptions(160, CascadeSettings().temperature, seed=0))
    assert re.match(r"(Hello|Hi)\b.*help", "".join([piece async for piece in pieces]))


async def test_the_model_answers_other_questions_about_time(model):
    (answer,) = await answers(model, "How does a sundial tell the time?")
    assert re.search(r"shadow|\bsun\b", answer)


def test_a_new_minute_changes_only_the_end_of_a_request(model):
    def tokens(now):
        prompt = prompt_for(None, embedded=True, clock=lambda: now)
        return model.template.request(request(prompt, "Hello.", "Hello there, what can I do for you?", "Why now?"))

    before, after = tokens(NOW), tokens(NOW + MINUTE)
    assert 0 < len(after) - common_length(before, after) < 24


@pytest.mark.parametrize("other_role", ["{{ raise_exception('Roles must alternate.') }}", ""])
def test_a_template_without_tool_messages_gets_the_time_in_its_prompt(model, other_role, tmp_path):
    (tmp_path / "tokenizer.json").write_text(model.template._tokenizer.to_str())
    source = "{% for m in messages %}{% if m.role == 'tool' %}OTHER{% else %}{{ m.role }}: {{ m.content }}|{% endif %}"
    settings = {"template": source.replace("OTHER", other_role) + "{% endfor %}", "named": {}, "stops": []}
    (tmp_path / "template.json").write_text(json.dumps(settings))
    template = ChatTemplate(tmp_path)
    tokens = template.request(PROMPT.with_time([Message("system", "Be brief."), Message("user", "Time?")]))
    assert template.text(tokens) == f"system: Be brief. {TOLD}|user: Time?|"


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is the capital of Japan?", "Tokyo"),
        ("When did the Second World War end?", "1945"),
        ("Thanks.", "welcome"),
    ],
)
async def test_a_plain_question_gets_a_short_answer(model, question, expected):
    (answer,) = await answers(model, question)
    assert expected in answer
    assert len(answer.split()) <= 15


async def test_the_callers_name_is_remembered_as_theirs(model):
    *_, answer = await answers(model, "My name is Alice.", "What is the capital of Spain?", "What is my name?")
    assert "your name is alice" in answer.lower()


async def test_a_calls_own_prompt_replaces_the_default_and_its_examples(model):
    prompt = "You are Marvin, a robot. Answer in one short sentence."
    for embedded in (True, False):
        own = prompt_for(f" {prompt}\n", embedded=embedded)
        assert request(own, "Hi.") == [Message("system", f" {prompt}\n"), Message("user", "Hi.")]
    assert prompt_for(" \n", embedded=True).opening == OPENING
    (answer,) = await answers(model, "What is your name?", system_prompt=prompt)
    assert "Marvin" in answer


@pytest.mark.parametrize("tools", [False, True])
def test_a_chat_server_gets_the_current_time_in_one_system_message(tools):
    now = NOW
    prompt = prompt_for(None, embedded=False, tools=tools, clock=lambda: now)
    system, user = request(prompt, "Hi.")
    assert (system.role, user) == ("system", Message("user", "Hi."))
    assert system.text.endswith(TOLD)
    now += 127 * MINUTE
    assert request(prompt, "Hi.")[0].text.endswith("It is Friday, June 15, 2029. The time is 12:05 AM EDT.")


def test_the_opening_leaves_most_of_the_window_to_the_call(model):
    assert len(model.template.before_user(OPENING)) <= model.window_tokens // 4
