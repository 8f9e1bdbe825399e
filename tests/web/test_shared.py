"""The pages on a shared server: its keys, queue, voices and status, installing it, and a network that fails."""

import io
import json
from urllib.parse import quote

import pytest
from PIL import Image
from playwright.sync_api import expect

from duplex_server.auth.keys import Key
from duplex_server.auth.tokens import issue_token
from tests.server.fakes import PROGRAM
from tests.serving import serve, shared_link
from tests.web.browsing import (
    DESKTOP,
    MICROPHONE,
    PHONE,
    SCRIPTED_MICROPHONE,
    WITHOUT_OPUS,
    expect_state,
    expect_to_fit,
    press,
    tapped_page,
    wait_until,
)
from tests.web.proxy import proxy_to

KEY = 'a/key="with"%41,#signs&<>'
AUTHORISED = {"Authorization": f"Bearer {KEY}"}
EVERYWHERE = "JSON.stringify([location.href, localStorage, sessionStorage])"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    env = {"DUPLEX_CACHE": str(tmp_path_factory.mktemp("cache")), "DUPLEX_API_KEY": KEY}
    with serve("--share", "--max-calls", 1, program=PROGRAM, env=env) as served:
        yield served


@pytest.fixture(scope="module")
def fragment(server):
    return "#" + shared_link(server).partition("#")[2]


@pytest.fixture
def page(browser):
    with tapped_page(browser, ignore_https_errors=True, viewport=PHONE) as page:
        page.add_init_script(SCRIPTED_MICROPHONE)
        yield page


def new_token(page, server):
    return page.request.post(f"{server.url}/v1/realtime/client_secrets", headers=AUTHORISED).json()["value"]


def test_a_wrong_key_is_explained_and_the_right_one_is_remembered(page, server, fragment):
    page.goto(server.url)
    expect_state(page, "This server needs a key")
    page.goto(f"{server.url}/?first#key=cut%20short")
    expect(page.get_by_role("alert")).to_contain_text("The key was not accepted")
    assert "short" not in page.evaluate(EVERYWHERE)
    expect_to_fit(page)
    page.get_by_label("Key or link").fill(server.url + fragment)
    press(page, "Use this key")
    expect_state(page, "Ready when you are")
    press(page, "Start call")
    expect_state(page, "Listening")
    expect(page.get_by_role("alert")).to_be_hidden()

    # As an installed page starts: without a key, or with the one of an earlier day.
    for start in ("/?bare", "/?stale#key=yesterdays"):
        press(page, "End call")
        page.goto(server.url + start)
        press(page, "Start call")
        expect_state(page, "Listening")
    press(page, "End call")
    press(page, "Settings")
    press(page, "Forget the key")
    expect_state(page, "This server needs a key")


def test_a_forgotten_key_is_gone_from_every_tab_and_from_the_history(page, server, fragment):
    page.goto(f"{server.url}/{fragment}")
    expect_state(page, "Ready when you are")
    page.wait_for_function("() => localStorage.length")
    assert "#" not in page.url
    token = new_token(page, server)
    other = page.context.new_page()
    other.goto(f"{server.url}/#key={token}")
    away = page.context.new_page()
    away.goto(f"{server.url}/#key={token}")
    away.goto(f"{server.url}/healthz")
    page.goto(f"{server.url}/?later")
    press(page, "Settings")
    press(page, "Forget the key")
    page.go_back()
    away.go_back()
    for tab in (page, other, away):
        expect_state(tab, "This server needs a key")
        everywhere = tab.evaluate(EVERYWHERE)
        assert not [secret for secret in (token, fragment.removeprefix("#key=")) if secret in everywhere]


def test_the_newest_key_that_works_wins_and_a_bad_one_is_named_at_once(page, server, fragment):
    def stored():
        return page.evaluate("JSON.parse(localStorage['duplex-server.key'] ?? '{}').key")

    expired = issue_token(Key(KEY), 1)
    page.goto(f"{server.url}/#key={expired}")
    expect(page.get_by_role("alert")).to_contain_text("The token has expired")
    page.get_by_label("Key or link").fill(KEY)
    press(page, "Use this key")
    expect_state(page, "Ready when you are")
    assert stored() == KEY
    page.goto(f"{server.url}/{fragment}")
    wait_until(page, lambda: stored() == fragment.removeprefix("#key="))
    page.goto(f"{server.url}/#key=wrong")
    expect(page.locator("#warning")).to_contain_text("The new key was not accepted")
    assert stored() == fragment.removeprefix("#key=")

    # As the first release stored it.
    page.evaluate("key => { localStorage['duplex-server.key'] = JSON.stringify({ version: 1, key }); }", KEY)
    page.reload()
    press(page, "Start call")
    expect_state(page, "Listening")
    press(page, "End call")


def test_a_key_with_signs_lists_the_voices_and_a_token_waits_its_turn(page, server):
    page.request.post(f"{server.url}/v1/voices?name=kept", headers=AUTHORISED, data=MICROPHONE.read_bytes())
    sent = []
    page.on("websocket", lambda socket: socket.on("framesent", lambda frame: sent.append(frame)))
    page.goto(f"{server.url}/#key={quote(KEY)}")
    press(page, "Settings")
    page.get_by_label("Speak like").select_option(label="kept, on the server")
    press(page, "Done")
    press(page, "Start call")
    expect_state(page, "Listening")
    assert json.loads(sent[0])["payload"]["voice"] == "kept"
    expect(page.locator("#recording")).to_be_hidden()

    token = new_token(page, server)
    with tapped_page(page.context.browser, ignore_https_errors=True) as second:
        second.goto(f"{server.url}/#key={token}")
        second.reload()
        press(second, "Start call")
        press(second, "Leave queue")
        press(second, "Start call")
        expect_state(second, "Number 1 in the queue")
        press(page, "End call")
        expect_state(second, "Listening")
        press(second, "End call")
        assert token not in second.evaluate("JSON.stringify(localStorage)")


def test_the_status_page_keeps_its_key_for_the_tab_and_follows_the_server(page, server):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.clock.install()
    page.goto(f"{server.url}/status/")
    for key, state in [("wrong", "The key is wrong."), (KEY, "It takes calls.")]:
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#hint")).to_have_text(state)
    page.reload()
    expect(page.locator("#calls")).to_have_text("0 of 1")
    expect(page.locator("#memory")).to_contain_text("Engine process")
    expect(page.locator("#pools")).to_be_hidden()
    assert page.evaluate("[localStorage.length, document.documentElement.scrollWidth]") == [0, PHONE["width"]]
    assert not [url for url in urls if "signs" in url]

    page.route("**/metrics", lambda route: route.abort())
    page.clock.fast_forward(2000)
    expect_state(page, "Unreachable")
    page.route("**/metrics", lambda route: route.fulfill(body="duplex_ready 0\nprocess_start_time_seconds 1"))
    page.clock.fast_forward(2000)
    expect_state(page, "Loading")
    expect(page.locator("#notice")).to_contain_text("restarted")


def test_an_installed_page_starts_with_the_key_and_has_its_icons(page, server, fragment):
    page.goto(f"{server.url}/{fragment}")
    parsed = page.context.new_cdp_session(page).send("Page.getAppManifest")
    assert not parsed["errors"]
    icons = {icon["src"]: icon["sizes"] for icon in json.loads(parsed["data"])["icons"]}
    icons[page.locator("[rel=apple-touch-icon]").get_attribute("href")] = "180x180"
    for path, size in icons.items():
        image = Image.open(io.BytesIO(page.request.get(f"{server.url}/{path}").body()))
        assert (image.format, f"{image.width}x{image.height}") == ("PNG", size)
    page.wait_for_function("() => localStorage.length")
    page.goto(parsed["manifest"]["startUrl"])
    assert "#" not in page.url
    press(page, "Start call")
    expect_state(page, "Listening")
    press(page, "End call")

    page.add_init_script("navigator.standalone = false")  # as in Safari, which then installs the address as it is
    page.goto(f"{server.url}/?safari{fragment}")
    press(page, "Settings")
    assert (page.locator("[rel=manifest]").count(), "#" in page.url) == (0, False)
    press(page, "Install with the key")
    assert page.evaluate("location.hash") == fragment
    press(page, "Forget the key")
    expect_state(page, "This server needs a key")
    assert page.evaluate("location.hash") == ""

    page.add_init_script("navigator.standalone = true")  # installed, so it starts at that address every time
    page.goto(f"{server.url}/?installed{fragment}")
    expect_state(page, "This server needs a key")


@pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_a_call_outlives_its_connection_with_nothing_lost_or_repeated(page, server, fragment, size):
    """This engine answers a text with the same text and one second of a constant level, which Opus would not carry."""
    page.add_init_script(WITHOUT_OPUS)
    page.set_viewport_size(size)
    box = page.get_by_role("textbox", name="Message")
    with proxy_to(server.url) as network:
        page.goto(f"{network.url}/{fragment}")
        press(page, "Start call")
        press(page, "Pause")  # typed text ends it
        box.fill("Before")
        box.press("Enter")
        page.wait_for_function("() => tap.audibleSeconds > 0.9")
        network.cut()
        expect_state(page, "Reconnecting")
        box.fill("During")
        box.press("Enter")
        page.wait_for_function("() => tap.silentSeconds > 0.3")
        network.mend()
        expect(page.locator(".assistant")).to_have_text(["Before", "During"])
        page.wait_for_function("() => tap.audibleSeconds > 1.9 && tap.silentSeconds > 0.3")
        expect_state(page, "Listening")
        assert page.evaluate("tap.audibleSeconds") == pytest.approx(2, abs=0.1)
        expect(page.locator("#warning")).to_be_empty()
        expect(page.locator(".caller")).to_have_class(["caller"] * 2)
        press(page, "End call")
