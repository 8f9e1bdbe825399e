"""The page's calls over WebRTC, and its fallback to the WebSocket."""

import io
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from duplex_model.resources import ASSETS
from tests.clients.chat_server import scripted_chat
from tests.paths import DATA
from tests.server import fakes
from tests.serving import ROOT, TINY_FLAGS, readings, serve
from tests.web.browsing import (
    PHONE,
    SCRIPTED_MICROPHONE,
    expect_devices_released,
    expect_state,
    expect_to_fit,
    press,
    saved,
    say,
    send,
    wait_until,
)
from tests.web.udp_relay import relayed

KEY = "the-key-0123456789abcdef"
STORY = "London lies on a wide river. " + "Its bridges are old and its streets are long. " * 12 + "That is the ending."
AGENT = """[guide]
instructions = "You are a guide."
[[guide.tools]]
name = "weather"
description = "The weather in a city"
url = "{url}"
parameters = {{ type = "object", properties = {{ city = {{ type = "string" }} }} }}
"""
CHANNEL_TAP = """globalThis.received = [];
    const create = RTCPeerConnection.prototype.createDataChannel;
    RTCPeerConnection.prototype.createDataChannel = function (label) {
        const channel = create.call(this, label);
        channel.addEventListener("message", ({ data }) => received.push(JSON.parse(data)));
        globalThis.connection = this;
        return channel;
    };"""


@pytest.fixture(scope="module")
def fake():
    with serve("--max-calls", 1, "--api-key", KEY, program=fakes.PROGRAM) as server:
        yield server
        assert "Traceback" not in server.log()


@contextmanager
def weather_service():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"It is raining in Rome.")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{service.server_port}/"
        finally:
            service.shutdown()


def open_with_webrtc(page, url, ice_ms=60_000):
    """On a busy machine, the client's own deadlines would make it fall back to the WebSocket."""
    source = (ROOT / "web/client/peer-link.js").read_text()
    for old, new in (("REQUEST_MS = 10_000", "REQUEST_MS = 60_000"), ("direct: 5000", f"direct: {ice_ms}")):
        assert old in source
        source = source.replace(old, new)
    page.route("**/client/peer-link.js", lambda route: route.fulfill(body=source, content_type="text/javascript"))
    page.add_init_script(SCRIPTED_MICROPHONE)
    page.add_init_script(CHANNEL_TAP)
    page.goto(url)
    press(page, "Settings")
    page.get_by_label("Use WebRTC").check()
    press(page, "Done")


def test_a_spoken_call_is_interrupted_runs_a_tool_and_is_saved_with_both_voices(page, tmp_path):
    cues = {"england": STORY, "italy": ("weather", {"city": "Rome"})}
    with scripted_chat(cues) as (chat_url, requests), weather_service() as tool_url:
        (agents := tmp_path / "agents.toml").write_text(AGENT.format(url=tool_url))
        with serve("--engine", "cascade", "--llm-url", chat_url, "--agents", agents) as server:
            open_with_webrtc(page, f"{server.url}/?agent=guide")
            press(page, "Start call")
            expect_state(page, "Listening")
            expect(page.locator("#transport")).to_have_text("WebRTC")
            say(page, DATA / "questions/england.flac")
            page.wait_for_function("() => received.some((event) => event.played_ms > 2500)")
            expect_state(page, "Speaking")
            say(page, DATA / "questions/italy.flac")
            expect(page.locator(".assistant").last).to_contain_text("raining in Rome")
            expect_state(page, "Listening")
            expect(page.locator("#transcript p")).to_have_class(
                ["caller", "assistant interrupted", "caller", "assistant"]
            )
            press(page, "End call")
            expect_devices_released(page)
            wait_until(page, lambda: readings(server).get('duplex_calls_ended_total{cause="hung_up"}'))

    told = next(message["content"] for message in requests[-1]["messages"] if message["role"] == "assistant")
    assert told.startswith("London lies")
    assert "ending" not in told
    expect(page.locator(".interrupted")).to_contain_text(told.strip())
    sound, _ = soundfile.read(io.BytesIO(saved(page, "Save audio").read_bytes()))
    assert np.abs(sound).max(axis=0).min() > 0.1
    assert saved(page, "Save transcript").read_text().endswith("Assistant: It is raining in Rome.\n")


def test_the_tiny_checkpoint_sees_the_camera_track_and_not_during_a_pause(page):
    with serve(*TINY_FLAGS, "--random-weights", "--max-calls", 1) as server:
        open_with_webrtc(page, server.url)
        press(page, "Camera")
        expect(page.get_by_label("What the assistant sees")).to_be_visible()
        press(page, "Start call")
        page.wait_for_function("() => received.some((event) => event.chunk_usage?.input_token_details.vision_tokens)")
        press(page, "Pause")
        page.wait_for_function("() => connection.getSenders()[1].track === null")
        press(page, "Resume")
        page.wait_for_function("() => connection.getSenders()[1].track?.readyState === 'live'")
        expect(page.locator("#transport")).to_have_text("WebRTC")
        press(page, "End call")
        expect_devices_released(page)


def test_without_udp_the_call_takes_the_only_slot_by_websocket_with_what_was_said_meanwhile(page, fake):
    wait_until(page, lambda: not readings(fake, KEY)["duplex_calls"])
    page.set_viewport_size(PHONE)
    with relayed(page) as network:
        network.up = False
        open_with_webrtc(page, f"{fake.url}/#key={KEY}", ice_ms=5000)
        press(page, "Start call")
        wait_until(page, lambda: network.dropped)
        say(page, ASSETS / "check_question.wav")
        expect(page.locator("#warning")).to_have_text(
            "WebRTC did not connect, so this call uses the WebSocket. UDP did not get through."
        )
        expect(page.locator(".assistant").first).to_contain_text("unit 0")  # it answers only a second with sound
        expect(page.locator("#transport")).to_have_text("WebSocket (fallback)")
        expect_to_fit(page)
        press(page, "End call")


def test_a_lost_connection_ends_the_call_visibly_and_it_can_be_continued(page, fake):
    with relayed(page) as network:
        open_with_webrtc(page, f"{fake.url}/#key={KEY}")
        press(page, "Start call")
        expect_state(page, "Listening")
        send(page, "Arrives")
        expect(page.locator(".assistant")).to_have_text(["Arrives"])
        expect_state(page, "Listening")
        network.up = False
        send(page, "Does not")
        expect(page.locator("#hint")).to_have_text("It cannot hear you until the connection is back.")
        expect(page.locator("#failure-title")).to_have_text("The call was dropped")
        expect(page.locator("#transcript p")).to_have_class(["caller", "assistant", "caller unsent"])
        expect(page.get_by_role("button", name="Continue")).to_be_visible()


def test_settings_from_before_the_choice_of_transport_still_open(page, fake):
    stored = json.dumps({"version": 1, "barge_in": False})
    page.add_init_script(f"localStorage.setItem('duplex-server.settings', {stored!r})")
    page.goto(f"{fake.url}/#key={KEY}")
    press(page, "Settings")
    expect(page.get_by_label("Stop when I speak over it")).not_to_be_checked()
    expect(page.get_by_label("Use WebRTC")).not_to_be_checked()
