"""OpenAI's Agents SDK in Chromium, unmodified and on its default transport, which is WebRTC."""

import json

import httpx

from duplex_model.speech.media import read_audio
from duplex_model.speech.recognition import Recogniser
from tests.clients.chat_server import scripted_chat
from tests.paths import DATA
from tests.server.protocols.openai.record import Record
from tests.serving import serve
from tests.web.browsing import SCRIPTED_MICROPHONE, say

KEY = "the-key-0123456789abcdef"
STORY = "London lies on a wide river. " + "Its bridges are old and its streets are long. " * 6 + "That is the ending."
CUES = {"england": STORY, "italy": ("weather", {"city": "Rome"})}


def test_a_call_with_a_token_is_interrupted_and_runs_a_tool(page, page_url):
    def wait_for(kind, count):
        script = "([kind, count]) => errors.length || events.filter(({ type }) => type === kind).length >= count"
        page.wait_for_function(script, arg=[kind, count])
        assert page.evaluate("errors") == []

    origin = page_url.removesuffix("/web/")
    with (
        scripted_chat(CUES) as (chat_url, requests),
        serve("--engine", "cascade", "--llm-url", chat_url, "--allow-origin", origin, "--api-key", KEY) as server,
    ):
        key = {"Authorization": f"Bearer {KEY}"}
        token = httpx.post(f"{server.url}/v1/realtime/client_secrets", headers=key, trust_env=False).json()["value"]
        page.add_init_script(SCRIPTED_MICROPHONE)
        page.goto(f"{origin}/tests/clients/programs/openai_agents.html")
        page.evaluate("([url, token]) => call(url, token)", [f"{server.url}/v1/realtime/calls", token])
        say(page, DATA / "questions/england.flac")
        wait_for("output_audio_buffer.started", 1)
        page.wait_for_timeout(2000)  # into the story
        say(page, DATA / "questions/italy.flac")
        wait_for("output_audio_buffer.cleared", 1)
        wait_for("output_audio_buffer.stopped", 1)
        page.wait_for_timeout(500)  # through the browser's jitter buffer
        sound, events = bytes(page.evaluate("heard()")), page.evaluate("events")
        page.evaluate("session.close()")

    record = Record()
    for event in events:
        record.add(json.dumps(event))
    heard = Recogniser.load("openai/whisper-base", "en", 1).transcribe(read_audio(sound)).lower()
    assert ("london" in heard, "ending" in heard, "raining in rome" in heard) == (True, False, True), heard
    told = next(message["content"] for message in requests[-1]["messages"] if message["role"] == "assistant")
    assert told.startswith("London lies")
    assert len(told) < len(STORY) / 2
