"""Drives the page in the system's Chromium, with a wav file as its microphone."""

import base64
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from tests.paths import VECTORS

MICROPHONE = VECTORS / "inputs" / "speech.wav"
TAP = Path(__file__).with_name("tap.js")
DESKTOP = {"width": 1280, "height": 800}
PHONE = {"width": 360, "height": 640}
WITHOUT_OPUS = "delete window.AudioEncoder; delete window.AudioDecoder;"
SCRIPTED_MICROPHONE = "addEventListener('DOMContentLoaded', () => { tap.scripted = true; })"
PATIENCE_MS = 60_000  # only a failure waits this long


@contextmanager
def chromium() -> Iterator[Browser]:
    found = filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"]))
    executable = next(found, None)
    if not executable:
        pytest.skip("needs Chromium on PATH (Debian: apt-get install chromium)")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable,
            args=[
                "--use-fake-device-for-media-stream=device-count=2",
                f"--use-file-for-fake-audio-capture={MICROPHONE}",
                "--disable-gpu",
                "--disable-quic",
            ],
        )


@contextmanager
def tapped_page(browser: Browser, **options) -> Iterator[Page]:
    """A page that may use the microphone, with tap.js in it. An uncaught exception there fails the test."""
    with browser.new_context(permissions=["microphone", "camera"], **options) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.add_init_script(path=TAP)
        errors = []
        context.on("weberror", lambda error: errors.append(error.error))
        yield context.new_page()
        assert not errors


def press(within: Page | Locator, button: str) -> None:
    within.get_by_role("button", name=button, exact=True).click()


def send(page: Page, text: str) -> None:
    box = page.get_by_role("textbox", name="Message")
    box.fill(text)
    box.press("Enter")


def saved(within: Page | Locator, button: str) -> Path:
    page = within if isinstance(within, Page) else within.page
    with page.expect_download() as download:
        press(within, button)
    return download.value.path()


def expect_state(page: Page, label: str) -> None:
    expect(page.locator("#state")).to_have_text(label)


def wait_until(page: Page, condition: Callable[[], object]) -> None:
    """For what is seen from outside the page. Playwright delivers its events only while it is being called."""
    for _ in range(PATIENCE_MS // 50):
        if condition():
            return
        page.wait_for_timeout(50)
    raise TimeoutError


def expect_to_fit(page: Page) -> None:
    size = page.locator("html").evaluate("root => ({ width: root.scrollWidth, height: root.scrollHeight })")
    assert size == page.viewport_size


def expect_devices_released(page: Page) -> None:
    page.wait_for_function("""() =>
        tap.microphones.length > 0
        && tap.microphones.every((track) => track.readyState === "ended")
        && tap.contexts.every((context) => context.state === "closed")""")


def heard(page: Page) -> tuple[np.ndarray, int]:
    """What has reached the loudspeaker since its first sound, and its rate."""
    encoded, rate = page.evaluate("""async () => {
        const reader = new FileReader();
        reader.readAsDataURL(new Blob(tap.blocks));
        await new Promise((resolve) => { reader.onload = resolve; });
        return [reader.result.split(",")[1], tap.contexts.at(-1).sampleRate];
    }""")
    return decode(encoded), rate


def tone(hertz: float, seconds: float, rate: int = 24_000) -> np.ndarray:
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)


def say(page: Page, file: Path) -> None:
    """Speaks into the microphone of a page that was given `SCRIPTED_MICROPHONE`."""
    page.evaluate("file => tap.say(file)", base64.b64encode(file.read_bytes()).decode())


def decode(encoded: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(encoded), "<f4")
