"""The settings, from the dialog to `session.init` and the devices."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from tests.web.browsing import PHONE, decode, expect_devices_released, expect_state, press, tone, wait_until

MINICPMO = {"name": "minicpmo", "languages": ["en", "zh"], "vision": True, "voice_cloning": True}
CASCADE = {"name": "cascade", "languages": ["en"]}


def open_settings(stand_in, engine):
    stand_in.engine |= engine
    stand_in.page.goto(stand_in.url)
    press(stand_in.page, "Settings")


def payload_after_a_reload(stand_in):
    stand_in.received.clear()
    stand_in.start_call()
    return stand_in.latest("session.init")["payload"]


def upload(page, samples):
    file = io.BytesIO()
    soundfile.write(file, samples, 44_100, format="WAV")
    page.locator("#voice-file").set_input_files({"name": "a.wav", "mimeType": "audio/wav", "buffer": file.getvalue()})


def test_choices_are_remembered_sent_and_reset(page, stand_in):
    page.set_viewport_size(PHONE)
    open_settings(stand_in, MINICPMO)
    page.get_by_label("Preset").select_option(label="中文助手")
    assert "中文" in page.get_by_label("Prompt").input_value()
    page.get_by_label("Prompt").fill("<b>请讲故事。</b>")
    page.get_by_label("Speak like").select_option("cori")
    page.get_by_label("How readily it stops").select_option("low")
    page.get_by_label("Tendency to listen").fill("1.5")
    expect(page.get_by_label("Silence that ends my turn")).to_be_hidden()
    assert page.locator("#settings .fields").evaluate("fields => fields.scrollWidth <= 360")

    payload = payload_after_a_reload(stand_in)
    assert payload["system_prompt"] == "<b>请讲故事。</b>"
    assert payload["config"] == {"language": "zh", "barge_in_sensitivity": "low", "listen_prob_scale": 1.5}
    assert 3 < len(decode(payload["voice"]["ref_audio_base64"])) / 16_000 < 10

    press(page, "Settings")
    press(page, "Reset all settings")
    payload = payload_after_a_reload(stand_in)
    assert (payload.keys(), payload["config"]) == ({"config", "extensions"}, {})


def test_the_cpu_engine_is_offered_only_what_it_has(page, stand_in):
    open_settings(stand_in, CASCADE)
    expect(page.get_by_label("Silence that ends my turn")).to_be_hidden()
    page.get_by_label("It answers").select_option("timer")
    page.get_by_label("Silence that ends my turn").fill("1200")
    page.get_by_label("Stop when I speak over it").uncheck()
    expect(page.get_by_label("Preset")).to_contain_text("English")
    expect(page.get_by_label("Preset")).not_to_contain_text("中文")
    for absent in ("Speak like", "Tendency to listen", "Camera", "Answer only once"):
        expect(page.get_by_role("dialog").get_by_label(absent)).to_be_hidden()
    assert payload_after_a_reload(stand_in)["config"] == {"barge_in": False, "end_of_turn_ms": 1200}


def test_half_duplex_is_a_choice_with_its_own_setting(page, stand_in):
    open_settings(stand_in, MINICPMO | {"half_duplex": True})
    page.get_by_label("Tendency to listen").fill("1.5")
    page.get_by_label("Answer only once").check()
    expect(page.get_by_label("Tendency to listen")).to_be_hidden()
    page.get_by_label("It answers").select_option("low")
    assert payload_after_a_reload(stand_in)["config"] == {"eagerness": "low"}
    assert stand_in.socket.url.endswith("mode=half_duplex")


def test_an_uploaded_voice_is_checked_cut_and_sent_at_16_khz(page, stand_in):
    open_settings(stand_in, MINICPMO)
    note = page.locator("#voice-note")
    page.locator("#voice-file").set_input_files({"name": "a.wav", "mimeType": "audio/wav", "buffer": b"no sound"})
    expect(note).to_contain_text("cannot read")
    upload(page, np.zeros(100_000))
    expect(note).to_contain_text("silent")
    upload(page, tone(300, 0.5, 44_100))
    expect(note).to_contain_text("less than 1 second")
    expect(page.get_by_label("Speak like")).to_have_value("default")
    upload(page, np.stack([tone(300, 12, 44_100)] * 2, axis=1))
    expect(note).to_contain_text("cut to its first 10 seconds")

    voice = decode(payload_after_a_reload(stand_in)["voice"]["ref_audio_base64"])
    assert len(voice) == 160_000
    assert np.abs(np.fft.rfft(voice)).argmax() / 10 == 300
    assert voice.std() == pytest.approx(0.5 / np.sqrt(2), abs=0.01)


def test_a_voice_is_recorded_and_the_microphone_let_go(page, stand_in):
    open_settings(stand_in, MINICPMO)
    press(page, "Record")
    page.wait_for_function("() => /[3-9] of 10/.test(document.querySelector('#voice-note').textContent)")
    press(page, "Stop")
    expect(page.get_by_label("Speak like")).to_have_value("own")
    assert page.evaluate("tap.microphones.map((track) => track.readyState)") == ["ended"]
    voice = decode(payload_after_a_reload(stand_in)["voice"]["ref_audio_base64"])
    assert len(voice) >= 16_000
    assert np.abs(voice).max() > 0.02


def test_devices_change_during_a_call_and_one_that_has_gone_is_passed_over(page, stand_in):
    stand_in.engine |= MINICPMO
    stand_in.start_call()
    press(page, "Mute")
    press(page, "Camera")
    expect(page.get_by_label("What the assistant sees")).to_be_visible()
    press(page, "Settings")
    dialog = page.get_by_role("dialog")
    picked = [dialog.get_by_label(name).select_option(index=2)[0] for name in ("Microphone", "Camera", "Loudspeaker")]
    page.wait_for_function(
        """([microphone, camera, loudspeaker]) => {
            const live = tap.microphones.filter((track) => track.readyState === "live");
            const ids = live.map((track) => track.getSettings().deviceId);
            const muted = live.every((track) => track.enabled === (track.kind === "video"));
            const routed = tap.contexts[0].sinkId === loudspeaker;
            return muted && routed && `${ids.sort()}` === `${[microphone, camera].sort()}`;
        }""",
        arg=picked,
    )

    page.evaluate("""localStorage["duplex-server.settings"] = '{"version":1,"microphone":"x","loudspeaker":"x"}'""")
    stand_in.start_call()
    expect(page.locator("#warning")).to_contain_text("loudspeaker")
    expect_state(page, "Listening")


def test_what_the_first_release_stored_opens_whole(page, stand_in):
    clip = np.rint(tone(300, 2, 16_000) * 2**15).astype("<i2")
    settings = {"version": 1, "preset": "zh-practice", "prompt": "Be brief.", "voice": "own", "half_duplex": True}
    settings |= {"barge_in": False, "barge_in_sensitivity": "high", "end_of_turn_ms": 900, "listen_prob_scale": 2}
    settings |= {"microphone": "m", "loudspeaker": "", "camera": "c"}
    stored = {"settings": settings, "voice": {"version": 1, "pcm16": base64.b64encode(clip).decode()}}
    page.goto(stand_in.url)
    for name, value in stored.items():
        page.evaluate(
            "([name, text]) => localStorage.setItem(name, text)", [f"duplex-server.{name}", json.dumps(value)]
        )
    stand_in.engine |= MINICPMO | {"half_duplex": True}
    payload = payload_after_a_reload(stand_in)
    assert payload["system_prompt"] == "Be brief."
    config = {"language": "zh", "barge_in": False, "barge_in_sensitivity": "high", "end_of_turn_ms": 900}
    assert payload["config"] == config
    assert np.array_equal(decode(payload["voice"]["ref_audio_base64"]) * 2**15, clip)
    press(page, "Settings")
    page.get_by_label("Stop when I speak over it").check()
    assert json.loads(page.evaluate("localStorage['duplex-server.settings']")) == settings | {"barge_in": True}


def test_a_written_prompt_outlives_a_change_of_preset_and_another_tabs_changes(page, stand_in):
    open_settings(stand_in, MINICPMO)
    other = stand_in.in_another_tab().page
    press(other, "Settings")
    prompt, own = page.get_by_label("Prompt"), "Speak like a pirate. " * 150
    prompt.focus()
    page.keyboard.insert_text(own)
    page.get_by_label("Preset").select_option("en-assistant")
    expect(other.get_by_label("Prompt")).to_have_value(own)
    other.get_by_label("How readily it stops").select_option("low")
    expect(page.get_by_label("How readily it stops")).to_have_value("low")
    expect(prompt).to_have_value(own)
    press(page, "Use the preset's prompt")
    expect(prompt).to_have_value("You are a helpful assistant.")
    press(page, "Use my own prompt")
    payload = payload_after_a_reload(stand_in)
    assert payload["system_prompt"] == own.strip()
    assert payload["config"] == {"language": "en", "barge_in_sensitivity": "low"}

    other.get_by_label("Prompt").fill("x" * 65_537)
    expect(other.locator("#prompt-note")).to_contain_text("65,537 characters, and the limit is 65,536")


def test_a_reset_forgets_the_prompt_and_the_clip_in_every_tab(page, stand_in):
    open_settings(stand_in, MINICPMO)
    page.get_by_label("Prompt").fill("A secret.")
    upload(page, tone(300, 2, 44_100))
    expect(page.get_by_label("Speak like")).to_have_value("own")
    other = stand_in.in_another_tab().page
    press(other, "Settings")
    press(other, "Reset all settings")
    expect(page.get_by_label("Prompt")).to_be_empty()
    expect(page.get_by_label("Speak like")).not_to_contain_text("Your clip")
    assert page.evaluate("localStorage.length") == 0


def test_settings_that_change_in_the_queue_are_used(page, stand_in):
    stand_in.engine |= MINICPMO | {"half_duplex": True}
    stand_in.greeting = {"type": "session.queued", "position": 1}
    stand_in.dial()
    expect_state(page, "Number 1 in the queue")
    press(page, "Settings")
    page.get_by_label("Answer only once").check()
    wait_until(page, lambda: stand_in.socket.url.endswith("mode=half_duplex"))
    socket = stand_in.socket
    page.get_by_label("Prompt").fill("Written while waiting.")
    press(page, "Done")
    stand_in.send(type="session.queue_done")
    assert stand_in.latest("session.init")["payload"]["system_prompt"] == "Written while waiting."
    assert stand_in.socket is socket


@pytest.mark.parametrize("choice", ["default", "john"])
def test_a_reset_or_a_pick_wins_over_a_recording(page, stand_in, choice):
    open_settings(stand_in, MINICPMO)
    press(page, "Record")
    page.wait_for_function("() => /[3-9] of 10/.test(document.querySelector('#voice-note').textContent)")
    if choice == "default":
        press(page, "Reset all settings")
    else:
        page.get_by_label("Speak like").select_option(choice)
    expect_devices_released(page)
    expect(page.locator("#voice-record")).to_have_text("Record")
    expect(page.get_by_label("Speak like")).to_have_value(choice)
    assert page.evaluate("localStorage['duplex-server.voice']") is None


def test_the_voice_buttons_return_when_a_call_ends_and_a_failed_download_is_explained(page, stand_in):
    stand_in.engine |= MINICPMO
    stand_in.start_call()
    press(page, "Settings")
    page.get_by_label("Speak like").select_option("cori")
    expect(page.locator("#voice-listen")).to_be_disabled()
    stand_in.send(type="session.closed", reason="server_shutdown")
    expect(page.locator("#voice-record")).to_be_enabled()
    page.route("**/voices/*.mp3", lambda route: route.abort())
    press(page, "Listen")
    expect(page.locator("#voice-note")).to_contain_text("The voice could not be loaded")
    press(page, "Done")
    press(page, "Start call")
    expect(page.get_by_role("alert")).to_contain_text("The voice could not be loaded")
    assert "fetch" not in page.locator("body").inner_text()


def test_a_voice_that_the_server_has_lost_is_named(page, stand_in):
    stand_in.voices = ["ada"]
    open_settings(stand_in, MINICPMO)
    page.get_by_label("Speak like").select_option(label="ada, on the server")
    stand_in.voices = []
    assert "voice" not in payload_after_a_reload(stand_in)
    expect(page.locator("#warning")).to_contain_text('The voice "ada" is no longer available')
    press(page, "Settings")
    expect(page.locator("#voice option:checked")).to_have_text("ada, no longer available")


def test_an_agent_is_picked_in_place_of_the_prompt_and_its_hanging_up_is_no_error(page, stand_in):
    stand_in.agents = ["booking", "<b>support</b>"]
    page.goto(stand_in.url)
    press(page, "Settings")
    expect(page.get_by_label("Agent").locator("option")).to_contain_text(["booking", "<b>support</b>"])
    page.get_by_label("Agent").select_option("booking")
    expect(page.get_by_label("Prompt", exact=True)).to_be_hidden()
    stand_in.start_call()
    assert stand_in.socket.url.endswith("agent=booking")
    assert "system_prompt" not in stand_in.latest("session.init")["payload"]
    stand_in.send(type="session.closed", reason="server_hangup")
    expect(page.get_by_role("button", name="Start call")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)

    page.goto(f"{stand_in.url}?agent=other")
    press(page, "Start call")
    wait_until(page, lambda: stand_in.socket.url.endswith("agent=other"))
