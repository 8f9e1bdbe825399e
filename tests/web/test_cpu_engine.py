"""Conversations on the page with the CPU engine's real models, in Opus."""

import re
import subprocess

import numpy as np
import pytest
from playwright.sync_api import expect

from duplex_model.resources import ASSETS
from tests.serving import ROOT, serve
from tests.web.browsing import DESKTOP, PHONE, SCRIPTED_MICROPHONE, expect_state, expect_to_fit, heard, press, say
from tests.web.proxy import proxy_to


@pytest.fixture(scope="module")
def server():
    with serve("--engine", "cascade") as served:
        yield served


def start_call(page, url, size):
    page.set_viewport_size(size)
    page.add_init_script(SCRIPTED_MICROPHONE)
    page.goto(url)
    press(page, "Start call")
    expect_state(page, "Listening")


def test_a_spoken_question_is_shown_and_answered_aloud_though_the_network_was_cut_meanwhile(page, server):
    with proxy_to(server.url) as network:
        start_call(page, network.url, PHONE)
        expect(page.get_by_text("a small fallback")).to_be_visible()
        network.cut()
        expect_state(page, "Reconnecting")
        say(page, ASSETS / "check_question.wav")
        said_at = page.evaluate("tap.contexts.at(-1).currentTime")
        page.wait_for_function("at => tap.contexts.at(-1).currentTime > at + 5", arg=said_at)
        network.mend()

        expect(page.locator(".caller")).to_contain_text(["capital of France"])
        expect(page.locator(".assistant")).to_contain_text(["Paris"])
        page.wait_for_function("() => tap.audibleSeconds > 1")
        assert np.abs(heard(page)[0]).max() > 0.1
        expect(page.locator("#codec")).to_have_text("Opus both ways")
        expect(page.locator("#stages")).to_contain_text("Recognition")
        expect(page.locator("#warning")).to_be_empty()
        expect_to_fit(page)
        press(page, "End call")


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_speaking_over_a_reply_stops_it_and_the_new_question_is_answered(page, server, size):
    start_call(page, server.url, size)
    page.get_by_role("textbox").fill("Please list all twelve months of the year, and then all the days of the week.")
    press(page, "Send")
    page.wait_for_function("() => tap.audibleSeconds > 1")
    say(page, ASSETS / "check_question.wav")
    expect(page.locator(".interrupted")).to_be_visible()
    expect(page.locator(".assistant").last).to_contain_text("Paris")
    expect(page.locator("#transcript p")).to_have_class(["caller", "assistant interrupted", "caller", "assistant"])
    expect(page.locator(".interrupted")).not_to_contain_text("December")
    expect_to_fit(page)
    press(page, "End call")


def test_the_manuals_example_runs_in_node(server):
    example = re.search(r"```js\n(.*?)```", (ROOT / "docs/guide/connecting.md").read_text(), re.DOTALL)[1]
    assert "http://127.0.0.1:8000" in example
    run = subprocess.run(
        ["node", "--experimental-websocket", "--input-type=module"],
        input=example.replace("http://127.0.0.1:8000", server.url),
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert "Rome" in run.stdout, run.stderr
