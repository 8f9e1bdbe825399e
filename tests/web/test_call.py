"""From microphone to loudspeaker, through the real server and a small model."""

import base64
import io
import json
from contextlib import nullcontext

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image
from playwright.sync_api import expect
from scipy.signal import butter, correlate, sosfiltfilt

from duplex_model.resources import ASSETS
from duplex_server.media.opus import OpusDecoder
from tests.model.minicpmo.folders import write_small_checkpoint
from tests.serving import serve
from tests.web.browsing import (
    DESKTOP,
    MICROPHONE,
    PHONE,
    SCRIPTED_MICROPHONE,
    WITHOUT_OPUS,
    expect_devices_released,
    expect_state,
    expect_to_fit,
    heard,
    press,
    say,
)
from tests.web.firefox import firefox_page

REPLIES = r"[...document.querySelectorAll('.assistant')].map((turn) => turn.textContent).join('').replace(/\s/g, '')"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    write_small_checkpoint(folder)
    # The scripted schedule makes sure that it speaks, whatever it hears.
    with serve("--model", folder, "--device", "cpu", "--random-weights") as served:
        yield served


@pytest.fixture(params=["chromium", "firefox"])
def either_page(request):
    with firefox_page() if request.param == "firefox" else nullcontext(request.getfixturevalue("page")) as page:
        yield page


def decoded(frames):
    """A stream of Opus frames, at 16 kHz."""
    assert {frame[0] for frame in frames} == {2}
    decoder = OpusDecoder()
    return np.concatenate([decoder.decode(frame[8:]) for frame in frames])


class Wire:
    """The binary frames and the events that the page has sent and received."""

    def __init__(self, page):
        self.sent = []
        self.received = []
        self.speech = []
        page.on("websocket", self._watch)

    def _watch(self, socket):
        self.socket = socket
        socket.on("framesent", lambda frame: isinstance(frame, bytes) and self.sent.append(frame))
        socket.on("framereceived", self._receive)

    def _receive(self, frame):
        if isinstance(frame, bytes):
            self.speech.append(frame)
        else:
            self.received.append(json.loads(frame))

    def wait_for_unit(self, index):
        while not any(event.get("chunk_index", -1) >= index for event in self.received):
            self.socket.wait_for_event("framereceived")

    def last_chunk(self):
        return np.frombuffer(next(frame for frame in reversed(self.sent) if frame[0] == 1)[8:], "<i2")

    def pictures(self):
        return [Image.open(io.BytesIO(frame[8:])) for frame in self.sent if frame[0] == 3]

    def wait_for_pictures(self, more):
        count = len(self.pictures()) + more
        while len(self.pictures()) < count:
            self.socket.wait_for_event("framesent")

    def deltas(self, kind):
        return [event[kind] for event in self.received if event.get("kind") == kind]


class WireInPage(Wire):
    """The same as the page itself records it, since WebDriver BiDi does not show a WebSocket's messages."""

    def __init__(self, page):
        self._page = page
        self.sent, self.received, self.speech = [], [], []
        page.add_init_script("""globalThis.wire = { sent: [], received: [] };
            globalThis.WebSocket = class extends WebSocket {
                constructor(...args) {
                    super(...args);
                    this.addEventListener("message", ({ data }) => wire.received.push(data));
                }
                send(data) {
                    if (typeof data !== "string") wire.sent.push(data);
                    super.send(data);
                }
            }""")

    def wait_for_unit(self, index):
        self._page.wait_for_function(
            "index => wire.received.some((data) => data.length && JSON.parse(data).chunk_index >= index)", arg=index
        )

    def read(self):
        sent, received = self._page.evaluate("""() => [wire.sent, wire.received].map((all) => all.map((data) =>
            typeof data === "string" ? data : btoa(String.fromCharCode(...new Uint8Array(data)))))""")
        self.sent = [base64.b64decode(frame) for frame in sent]
        for message in received:
            self._receive(message if message.startswith("{") else base64.b64decode(message))


def likeness(part, whole):
    """The best normalised correlation of `part` with any stretch of `whole`: 1 for a scaled copy."""
    part, whole = part.astype(float), whole.astype(float)
    energy = correlate(whole**2, np.ones(len(part)), "valid")
    products = correlate(whole, part, "valid")
    return (products / np.sqrt(np.maximum(energy, 1e-6 * energy.max()) * (part @ part))).max()


def voice_band(samples, rate):
    """Oversampled, so that a shift by a fraction of a sample does not spoil a correlation."""
    return soxr.resample(soxr.resample(samples, rate, 8000), 8000, 48_000)


def above_pitch(samples):
    """An echo canceller's high-pass filter shifts the phase of a voice's lowest harmonics."""
    return sosfiltfilt(butter(4, 500, "highpass", fs=16_000, output="sos"), samples)


def loudest(samples, length):
    start = correlate(samples**2, np.ones(length), "valid").argmax()
    return samples[start : start + length]


def test_a_call_sends_the_microphone_shows_the_text_and_plays_the_speech_in_opus(either_page, server):
    page, wire = either_page, WireInPage(either_page)
    page.goto(server.url)
    page.click("#show-settings")
    page.select_option("#voice", "john")
    page.click("#barge_in")  # off, since this microphone never stops
    page.click("#settings .heading button")
    page.click("#call")
    page.wait_for_function("() => document.body.innerText.includes('random weights')")
    page.wait_for_function("() => document.querySelector('meter').value > 0.2")
    assert page.evaluate("tap.microphones[0].getSettings().echoCancellation")
    page.wait_for_function("() => tap.audibleSeconds > 2 && document.querySelector('.assistant') !== null")
    wire.wait_for_unit(3)
    page.click("#call")
    expect_devices_released(page)
    wire.read()

    shown = page.evaluate(REPLIES)
    assert "".join("".join(wire.deltas("text")).split()).startswith(shown)

    # A busy machine leaves gaps between the pieces, and can break some. A wrong decoder or rate would spoil all.
    pieces, played = np.array_split(decoded(wire.speech[:50]), 6), voice_band(*heard(page))
    pieces = [piece for piece in pieces if piece.any()]  # a short first unit is padded with silence
    assert max(likeness(voice_band(loudest(piece, 4000), 16_000), played) for piece in pieces) > 0.95

    microphone = decoded(wire.sent)
    assert len(microphone) / len(wire.sent) == pytest.approx(640, abs=5)
    assert sum(len(frame) - 8 for frame in wire.sent) * 8 / (len(microphone) / 16_000) < 30_000
    # The browser's noise suppression reshapes the sound, and a busy machine may drop some of it.
    sent, spoken = loudest(above_pitch(microphone), 4000), above_pitch(soundfile.read(MICROPHONE)[0])
    assert likeness(voice_band(sent, 16_000), voice_band(spoken, 16_000)) > 0.7

    assert not [event for event in wire.received if event["type"] in ("session.warning", "error")]
    requests = page.evaluate("performance.getEntriesByType('resource').map(({ name }) => name)")
    assert requests
    assert all(url.removeprefix("blob:").startswith(server.url) for url in requests)

    page.goto(f"{server.url}/?again")
    page.click("#show-recent")
    page.click("summary")
    page.wait_for_function(f"shown => {REPLIES} === shown", arg=shown)
    page.evaluate("""() => { HTMLAnchorElement.prototype.click = function () { tap.download = this.href; }; }""")
    page.click("details [name=audio]")
    page.wait_for_function("() => tap.download")
    peaks = page.evaluate("""async () => {
        const file = await (await fetch(tap.download)).arrayBuffer();
        const sound = await new OfflineAudioContext(2, 1, 16000).decodeAudioData(file);
        return [0, 1].map((side) => sound.getChannelData(side).reduce((peak, sample) => Math.max(peak, sample)));
    }""")
    assert min(peaks) > 0.001


def test_a_half_duplex_call_answers_once_the_caller_has_finished_and_shows_the_wait(page, server):
    wire = Wire(page)
    page.add_init_script(SCRIPTED_MICROPHONE)
    page.goto(server.url)
    press(page, "Settings")
    page.get_by_label("Answer only once I have finished").check()
    press(page, "Done")
    press(page, "Start call")
    expect_state(page, "Listening")
    say(page, ASSETS / "check_question.wav")
    page.wait_for_function("() => tap.audibleSeconds > 0")
    expect(page.locator(".caller")).to_contain_text(["s of speech"])
    expect(page.locator(".assistant")).to_contain_text(["bla"])
    expect(page.locator("#stages")).to_contain_text("Wait after your turn")
    press(page, "End call")
    assert wire.socket.url.endswith("mode=half_duplex")


def test_a_second_call_works(page, server):
    page.goto(server.url)
    for _ in range(2):
        wire = Wire(page)
        with page.expect_websocket():
            press(page, "Start call")
        wire.wait_for_unit(0)
        press(page, "End call")
        expect_state(page, "Call ended")
        expect_devices_released(page)
    assert page.evaluate("tap.microphones.length") == 2


@pytest.mark.parametrize(("size", "scheme"), [(DESKTOP, "light"), (PHONE, "dark")], ids=["desktop", "phone"])
def test_the_model_sees_either_camera_and_a_muted_call_sends_silence(page, server, size, scheme):
    wire = Wire(page)
    page.add_init_script(WITHOUT_OPUS)
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    page.goto(server.url)
    press(page, "Camera")
    expect(page.get_by_label("What the assistant sees")).to_be_visible()
    with page.expect_websocket():
        press(page, "Start call")
    assert wire.socket.url.endswith("mode=video")
    while not any(
        event.get("chunk_usage", {}).get("input_token_details", {}).get("vision_tokens") for event in wire.received
    ):
        wire.socket.wait_for_event("framereceived")
    assert (wire.pictures()[0].format, wire.pictures()[0].width) == ("JPEG", 640)

    press(page, "Switch camera")
    press(page, "Mute")
    expect(page.locator("#hint")).to_have_text("It cannot hear you.")
    wire.wait_for_pictures(2)
    assert (len(wire.last_chunk()), wire.last_chunk().any()) == (640, False)
    assert page.evaluate("tap.microphones.map((track) => track.readyState)") == ["ended", "live", "live"]
    assert page.evaluate("tap.microphones[0].label !== tap.microphones[2].label")
    expect_to_fit(page)

    press(page, "End call")
    expect_devices_released(page)
    expect(page.get_by_label("What the assistant sees")).to_be_hidden()
    assert not [event for event in wire.received if event["type"] in ("session.warning", "error")]


def test_a_shared_screen_is_sent_until_the_browser_stops_it(page, server):
    wire = Wire(page)
    page.add_init_script("""navigator.mediaDevices.getDisplayMedia = async () => {
        const canvas = Object.assign(document.createElement("canvas"), { width: 1920, height: 1080 });
        setInterval(() => canvas.getContext("2d").fillRect(0, 0, 9, 9), 100);
        return (tap.screen = canvas.captureStream());
    }""")
    page.goto(server.url)
    with page.expect_websocket():
        press(page, "Start call")
    press(page, "Screen")
    wire.wait_for_pictures(1)
    assert wire.pictures()[0].size == (640, 360)
    page.evaluate("tap.screen.getTracks()[0].dispatchEvent(new Event('ended'))")
    expect(page.get_by_role("button", name="Screen")).to_have_attribute("aria-pressed", "false")
