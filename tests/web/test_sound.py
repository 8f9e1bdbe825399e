"""What reaches the loudspeaker and the saved file, when a stand-in server steers the player."""

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from tests.web.browsing import expect_state, heard, press, saved, tone, wait_until


def wait_for_peak(page, level):
    page.wait_for_function("level => Math.abs(tap.peak - level) < 0.005", arg=level)


@pytest.mark.parametrize("device_rate", [44_100, 48_000])
def test_pieces_reach_the_loudspeaker_as_one_unbroken_tone(page, stand_in, device_rate):
    page.add_init_script(f"addEventListener('DOMContentLoaded', () => {{ tap.deviceRate = {device_rate}; }})")
    stand_in.start_call()
    hertz, seconds = 437, 1.5
    press(page, "Pause")  # so that no piece can be late, however busy the machine is
    for piece in np.split(tone(hertz, seconds), [24_000, 35_001]):
        stand_in.speak(piece)
    stand_in.delta("listen", text="")
    expect(page.locator("#buffer")).to_contain_text("1500 ms")
    press(page, "Resume")
    page.wait_for_function("() => tap.audibleSeconds > 0 && tap.silentSeconds > 0.1")
    expect_state(page, "Listening")

    sound, rate = heard(page)
    assert rate == device_rate
    first, last = np.flatnonzero(np.abs(sound) > 0.05)[[0, -1]]
    assert (last - first) / rate == pytest.approx(seconds, abs=0.01)
    middle = sound[first + rate // 100 : last - rate // 100]
    phase = 2 * np.pi * hertz * np.arange(len(middle)) / rate
    basis = np.stack([np.sin(phase), np.cos(phase)], axis=1)
    weights = np.linalg.lstsq(basis, middle)[0]
    assert np.hypot(*weights) == pytest.approx(0.5, abs=0.005)
    assert np.abs(middle - basis @ weights).max() < 1e-3


def test_the_server_ducks_and_flushes_the_player_and_learns_what_was_heard(page, stand_in):
    stand_in.engine["playback_buffer_ms"] = 60
    stand_in.start_call()
    expect(page.locator("#buffer")).to_contain_text("lead 60 ms")
    assert stand_in.latest("session.init")["payload"]["extensions"]["lead"] is True
    stand_in.send(type="playback.lead", reply=1, lead_ms=35)
    expect(page.locator("#buffer")).to_contain_text("lead 35 ms")
    stand_in.speak(tone(500, 25))
    wait_for_peak(page, 0.5)
    page.wait_for_function("() => document.querySelector('#assistant-disc meter').value > 0.5")
    stand_in.send(type="playback.duck", reply=1)
    wait_for_peak(page, 0.1)
    stand_in.send(type="playback.unduck", reply=1)
    wait_for_peak(page, 0.5)
    stand_in.send(type="playback.flush", reply=1)
    stand_in.speak(tone(500, 25))
    expect_state(page, "Listening")
    page.wait_for_function("() => tap.silentSeconds > 0.3")
    heard_ms = 1000 * page.evaluate("tap.audibleSeconds")
    assert heard_ms < 25_000
    wait_until(page, lambda: abs(stand_in.latest("playback.ack")["played_ms"] - heard_ms) < 15)


def test_a_pause_holds_both_sides_and_the_button_interrupts(page, stand_in):
    stand_in.start_call()
    expect(page.get_by_role("button", name="Interrupt")).to_be_disabled()
    stand_in.speak(tone(500, 25))
    wait_for_peak(page, 0.5)
    press(page, "Pause")
    expect_state(page, "Paused")
    page.wait_for_function("() => tap.silentSeconds > 0.3")
    since_pause = stand_in.received[stand_in.received.index(stand_in.latest("session.pause")) :]
    assert "frame" not in [event["type"] for event in since_pause]
    assert not page.evaluate("tap.microphones[0].enabled")

    page.get_by_role("button", name="Interrupt").click(force=True)  # it is greyed, and must keep the held reply
    stand_in.send(type="session.unpaused")  # as after typed text
    wait_for_peak(page, 0.5)
    assert page.evaluate("tap.microphones[0].enabled")
    press(page, "Interrupt")
    expect_state(page, "Listening")
    wait_for_peak(page, 0)
    cancel = stand_in.latest("response.cancel")
    assert len(stand_in.events("response.cancel")) == 1
    assert cancel["reply"] == 1
    assert 0 < cancel["played_ms"] <= 1000 * page.evaluate("tap.audibleSeconds")


def test_the_saved_audio_has_each_side_as_it_was_heard(page, stand_in):
    stand_in.start_call()
    page.wait_for_function("() => document.querySelector('#caller-disc meter').value > 0.5")
    stand_in.speak(tone(500, 25))
    page.wait_for_function("() => tap.audibleSeconds > 0.5")
    press(page, "Interrupt")
    page.wait_for_function("() => tap.silentSeconds > 0.2")
    press(page, "End call")
    sound, rate = soundfile.read(saved(page, "Save audio"))
    caller, assistant = sound.T
    assert np.abs(caller).max() > 0.02
    assert np.abs(np.fft.rfft(assistant)).argmax() * rate / len(assistant) == pytest.approx(500, abs=2)
    first, last = np.flatnonzero(np.abs(assistant) > 0.01)[[0, -1]]
    assert (last - first) / rate == pytest.approx(page.evaluate("tap.audibleSeconds"), abs=0.02)


def test_ending_during_a_reply_marks_it_and_its_unheard_words(page, stand_in):
    stand_in.start_call()
    stand_in.speak(tone(500, 0.2))
    stand_in.answer("Heard out.")
    page.wait_for_function("() => tap.audibleSeconds > 0.15 && tap.silentSeconds > 0.2")
    stand_in.delta("text", reply=2, text="It begins,")
    stand_in.speak(tone(500, 25), reply=2)
    stand_in.answer(" and it goes on.", reply=2)
    page.wait_for_function("() => tap.audibleSeconds > 0.5")
    press(page, "End call")
    expect(page.locator(".assistant")).to_have_class(["assistant", "assistant cut"])
    expect(page.locator(".cut s")).to_have_text("and it goes on.")
    assert saved(page, "Save transcript").read_text().splitlines() == [
        "Assistant: Heard out.",
        "Assistant: It begins, [cut off; not heard: and it goes on.]",
    ]
    press(page, "Continue")
    expect_state(page, "Listening")
    history = stand_in.latest("session.init")["payload"]["history"]
    assert [message["content"] for message in history] == ["Heard out.", "It begins,"]
