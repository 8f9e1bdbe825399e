"""The page on a shared server: its key, installing it, and a network that comes and goes."""

import io
import json

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.server.fakes import PROGRAM
from tests.serving import serve, shared_link
from tests.web.browsing import (
    DESKTOP,
    PHONE,
    SCRIPTED_MICROPHONE,
    WITHOUT_OPUS,
    expect_state,
    expect_to_fit,
    press,
    tapped_page,
)
from tests.web.proxy import proxy_to


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve("--share", program=PROGRAM, env={"DUPLEX_CACHE": str(tmp_path_factory.mktemp("cache"))}) as served:
        yield served


@pytest.fixture(scope="module")
def fragment(server):
    return "#" + shared_link(server).partition("#")[2]


@pytest.fixture
def page(browser):
    with tapped_page(browser, ignore_https_errors=True, viewport=PHONE) as page:
        page.add_init_script(SCRIPTED_MICROPHONE)
        yield page


def test_a_wrong_key_is_explained_and_the_right_one_is_remembered(page, server, fragment):
    for address in (server.url, f"{server.url}/#key=cut%20short"):
        page.goto(address)
        press(page, "Start call")
        expect(page.get_by_role("alert")).to_contain_text("This server needs its link")
    expect_to_fit(page)
    page.get_by_label("The server's link").fill(server.url + fragment)
    press(page, "Use this link")
    expect_state(page, "Listening")
    expect(page.get_by_role("alert")).to_be_hidden()

    # As an installed page starts: without a key, or with the one of an earlier day.
    for start in ("/?bare", "/?stale#key=yesterdays"):
        press(page, "End call")
        page.goto(server.url + start)
        press(page, "Start call")
        expect_state(page, "Listening")
    press(page, "End call")


def test_an_installed_page_starts_with_the_key_and_has_its_icons(page, server, fragment):
    page.goto(f"{server.url}/{fragment}")
    parsed = page.context.new_cdp_session(page).send("Page.getAppManifest")
    assert not parsed["errors"]
    icons = {icon["src"]: icon["sizes"] for icon in json.loads(parsed["data"])["icons"]}
    icons[page.locator("[rel=apple-touch-icon]").get_attribute("href")] = "180x180"
    for path, size in icons.items():
        image = Image.open(io.BytesIO(page.request.get(f"{server.url}/{path}").body()))
        assert (image.format, f"{image.width}x{image.height}") == ("PNG", size)
    page.goto(parsed["manifest"]["startUrl"])
    assert "#" not in page.url
    press(page, "Start call")
    expect_state(page, "Listening")
    press(page, "End call")

    page.add_init_script("navigator.standalone = false")  # as in Safari, which then installs the address as it is
    page.goto(f"{server.url}/?safari{fragment}")
    assert (page.locator("[rel=manifest]").count(), page.url.endswith(fragment)) == (0, True)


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
        press(page, "End call")
