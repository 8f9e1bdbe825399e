from concurrent.futures import ThreadPoolExecutor

import pytest

from duplex_model.cascade.context import ChatContext, prompt_for
from duplex_model.cascade.llm import Message, ReplyOptions
from duplex_model.cascade.llm.embedded.model import EmbeddedChatModel
from duplex_model.cascade.models import CascadeSettings
from duplex_model.cascade.options import DEFAULT_LLM

PROMPT = prompt_for(None, embedded=True)
OPENING = PROMPT.opening


@pytest.fixture(scope="module")
def model():
    with ThreadPoolExecutor(1) as worker:
        yield EmbeddedChatModel.load(DEFAULT_LLM, 1024, 2, worker, OPENING)


async def answers(model, *said, system_prompt=None):
    chat, messages, settings = model.open(), prompt_for(system_prompt, embedded=True).opening, CascadeSettings()
    for text in said:
        messages.append(Message("user", text))
        pieces = chat.reply(messages, ReplyOptions(settings.reply_tokens, settings.temperature, seed=0))
        messages.append(Message("assistant", "".join([piece async for piece in pieces])))
    return [message.text for message in messages[1 - 2 * len(said) :: 2]]


@pytest.mark.parametrize(
    "question",
    [
        "Do you know what time it is?",
        "what's the time",
        "What's today's date?",
        "What day of the week is it?",
        "What time is it in London?",
        "Is it going to rain tomorrow?",
        "Will it snow?",
        "How hot is it outside?",
        "What's the weather like in Chicago?",
        "Tell me the latest headlines.",
        "What is the current year?",
        "What's today?",
        "Is it raining now?",
        "Will it rain on Friday?",
        "Can you tell me what time it is.",
        "Please tell me the time.",
    ],
)
def test_a_question_about_the_present_is_declined_by_default(question):
    assert "no clock" in PROMPT.refusal(question)
    assert prompt_for("You are a clock.", embedded=True).refusal(question) is None
    assert prompt_for(None, embedded=False).refusal(question) is None


@pytest.mark.parametrize(
    "said",
    [
        "How are you today?",
        "What causes rain?",
        "What day comes after Tuesday?",
        "How many times does a heart beat in a minute?",
        "What is the temperature of the sun?",
        "What is the date of Christmas?",
        "The weather is nice today.",
        "Why do cats sleep all the time?",
        "Who was president at the time?",
        "Can you recommend a hotel for tomorrow?",
        "I had a bad day today, can you tell me a joke?",
        "Who invented the weather balloon?",
        "What is the weather like on Mars?",
        "Is it cold in Antarctica?",
    ],
)
def test_other_talk_of_time_and_weather_goes_to_the_model(said):
    assert PROMPT.refusal(said) is None


def test_a_refusal_is_not_remembered():
    context = ChatContext(PROMPT, lambda message: 1, 100)
    context.commit_reply("What time is it?", "I can't tell.")
    assert context.messages == OPENING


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
    assert prompt_for(f" {prompt}\n", embedded=True).opening == [Message("system", prompt)]
    assert prompt_for(" \n", embedded=True) == PROMPT
    (answer,) = await answers(model, "What is your name?", system_prompt=prompt)
    assert "Marvin" in answer


def test_a_chat_server_gets_no_examples():
    assert prompt_for(None, embedded=False).opening == OPENING[:1]


def test_the_opening_leaves_most_of_the_window_to_the_call(model):
    assert len(model.template.before_user(OPENING)) <= model.window_tokens // 4
