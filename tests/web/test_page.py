"""The page against a stand-in server: what it shows, and how it explains failures."""

import pytest
from playwright.sync_api import expect

from tests.web.browsing import SCRIPTED_MICROPHONE, expect_devices_released, expect_state, expect_to_fit, press


def expect_failure(page, words):
    expect(page.get_by_role("alert")).to_contain_text(words)
    expect(page.locator("#call")).to_have_text("Start call")


def test_markup_from_the_server_stays_text(page, stand_in):
    markup = '<img src="x" onerror="document.title = 1">'
    stand_in.engine["name"] = markup
    stand_in.start_call()
    stand_in.delta("text", text=markup[:12])
    stand_in.delta("text", text=markup[12:])
    stand_in.send(type="input.transcript", item_id=markup, text=markup, final=True)
    stand_in.send(type="session.warning", code="test", message=markup)
    for shown in ("#warning", "#engine", ".assistant", ".caller"):
        expect(page.locator(shown)).to_have_text(markup)
    assert page.locator("img[onerror]").count() == 0
    expect_state(page, "Speaking")
    stand_in.send(type="response.truncated", reply=1, text=f"{markup} heard")
    expect(page.locator(".assistant")).to_have_text(f"{markup} heard")

    stand_in.send(type="error", error={"code": "session_failed", "message": markup})
    expect_failure(page, markup)
    assert page.locator("img[onerror]").count() == 0


@pytest.mark.parametrize("offered", [True, False])
def test_only_what_the_engine_has_is_asked_for_and_shown(page, stand_in, offered):
    stand_in.engine |= {"transcripts": offered, "vision": offered}
    stand_in.start_call()
    assert stand_in.latest("session.init")["payload"]["extensions"]["transcripts"] == offered
    expect(page.get_by_role("button", name="Camera")).to_have_count(int(offered))


def test_the_page_waits_for_a_server_that_is_loading(page, stand_in):
    stand_in.ready_status = 503
    page.clock.install()
    page.goto(stand_in.url)
    expect_state(page, "Waiting for the server")
    stand_in.ready_status = 200
    page.clock.fast_forward(2000)
    expect_state(page, "Ready when you are")


def test_a_blocked_camera_is_explained_and_the_call_goes_on(page, stand_in):
    stand_in.engine["vision"] = True
    stand_in.start_call()
    page.evaluate(
        "() => { navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException('', 'NotAllowedError')) }"
    )
    press(page, "Camera")
    expect(page.locator("#warning")).to_contain_text("The camera is blocked")
    expect_state(page, "Listening")


def test_the_screen_stays_awake_for_as_long_as_the_call(page, stand_in):
    page.add_init_script(
        "navigator.wakeLock.request = async () => { tap.awake = true; return { release() { tap.awake = false; } }; }"
    )
    stand_in.start_call()
    assert page.evaluate("tap.awake")
    press(page, "End call")
    assert not page.evaluate("tap.awake")


def test_the_callers_words_get_bubbles_and_a_later_transcript_replaces_its_own(page, stand_in):
    stand_in.start_call()
    for item, text in [("a", "What is"), ("b", "<b>Hello</b>"), ("a", "What is love?")]:
        stand_in.send(type="input.transcript", item_id=item, text=text, final=True)
    expect(page.locator(".caller")).to_have_text(["What is love?", "<b>Hello</b>"])

    box = page.get_by_role("textbox")
    for text in ("  ", " <i>typed</i> "):
        box.fill(text)
        box.press("Enter")
    expect(page.locator(".caller")).to_have_text(["What is love?", "<b>Hello</b>", "<i>typed</i>"])
    expect(box).to_be_empty()
    assert stand_in.latest("input.standalone")["contents"] == [{"kind": "text", "text": "<i>typed</i>"}]
    assert len(stand_in.events("input.standalone")) == 1


def test_a_late_transcript_goes_before_its_answer_and_an_interruption_after(page, stand_in):
    stand_in.start_call()
    stand_in.delta("text", reply=1, text="Paris")
    before = {"reply": 1, "response_id": "s-1"}
    stand_in.send(type="input.transcript", item_id="a", text="Capital of France?", final=True, before=before)
    stand_in.delta("text", reply=1, text=" it is.")
    stand_in.delta("text", reply=2, text="It lies on the Seine.")
    stand_in.send(type="playback.flush", reply=2)
    stand_in.send(type="input.transcript", item_id="b", text="Thanks.", final=True)
    stand_in.send(type="response.truncated", reply=2, text="It lies")
    expect(page.locator("#transcript p")).to_have_text(["Capital of France?", "Paris it is.", "It lies", "Thanks."])

    press(page, "End call")
    with page.expect_download() as download:
        press(page, "Save transcript")
    assert download.value.path().read_text().splitlines() == [
        "You: Capital of France?",
        "Assistant: Paris it is.",
        "Assistant: It lies [interrupted]",
        "You: Thanks.",
    ]


def test_the_drawer_shows_the_calls_figures(page, stand_in):
    stand_in.engine["details"] = {"window_tokens": 8000}
    stand_in.start_call()
    press(page, "Details")
    metrics = {"kv_cache_length": 2000, "wall_clock_ms": 140.2, "decode_ms": 31, "prefill_ms": 0}
    stand_in.delta("listen", chunk_index=0, chunk_usage={}, metrics=metrics)
    stand_in.delta("text", text="Hi", chunk_usage={}, metrics={"kv_cache_length": 0, "chat_ms": 300})
    expect(page.locator("#stages > *")).to_have_text(["Decode31 ms", "First clause300 ms"])
    expect(page.locator("#lag")).to_contain_text("140 ms")
    expect(page.locator("#context")).to_have_text("2,000 of 8,000 tokens")
    expect(page.locator("#codec")).to_have_text("PCM16 both ways")
    expect(page.locator("#echo")).to_have_text("Granted")
    page.keyboard.press("Escape")
    expect(page.locator("#details")).to_be_hidden()
    press(page, "Mute")
    stand_in.delta("listen", text="", end_of_turn=True)
    expect_state(page, "Muted")


def test_history_is_bounded_and_the_newest_words_stay_in_view_on_a_phone(page, stand_in):
    page.set_viewport_size({"width": 360, "height": 640})
    stand_in.start_call()
    # Sending this many would take seconds.
    page.get_by_role("log").evaluate("log => { log.innerHTML = '<p>Earlier</p>'.repeat(495); }")
    for reply in range(1, 10):
        stand_in.delta("text", reply=reply, text=f"Turn {reply}")
    stand_in.delta("text", reply=10, text="x" * 10_000 + "end")
    turns = page.get_by_role("log").locator("p")
    expect(turns.last).to_contain_text("end")
    assert turns.count() == 500
    assert len(turns.last.text_content()) == 4000
    assert page.get_by_role("log").evaluate("log => log.scrollHeight - log.scrollTop - log.clientHeight") < 2
    assert page.get_by_role("log").bounding_box()["height"] > 350
    expect_to_fit(page)


def test_the_keyboard_starts_and_ends_a_text_only_call(page, stand_in):
    stand_in.engine["speech"] = False
    page.goto(stand_in.url)
    for _ in ("Details", "Settings", "The conversation", "Start call"):
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.get_by_text("text only")).to_be_visible()
    expect(page.get_by_role("log")).to_have_attribute("aria-live", "polite")
    page.keyboard.press("Space")
    expect_state(page, "Call ended")
    expect_devices_released(page)


def test_ending_during_the_permission_prompt_releases_the_microphone(page, stand_in):
    page.goto(stand_in.url)
    page.evaluate("() => { tap.permission = new Promise((resolve) => { tap.allow = resolve; }); }")
    press(page, "Start call")
    page.wait_for_function("() => tap.microphones.length > 0")
    press(page, "End call")
    page.evaluate("tap.allow()")
    expect_devices_released(page)
    assert stand_in.socket is None


def test_a_loading_server_is_explained_and_a_later_try_works(page, stand_in):
    stand_in.ready_status = 503
    stand_in.dial()
    expect_failure(page, "not ready")
    stand_in.ready_status = 200
    press(page, "Start call")
    expect_state(page, "Listening")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_an_unreachable_server_is_explained_before_and_after_a_click(page, stand_in):
    stand_in.ready_status = 502
    page.goto(stand_in.url)
    expect_failure(page, "cannot be reached")
    page.route("**/readyz", lambda route: route.abort())
    press(page, "Start call")
    expect_failure(page, "cannot be reached")


def test_a_queue_shows_the_place_and_the_call_starts_by_itself(page, stand_in):
    stand_in.greeting = {"type": "session.queued", "position": 3}
    stand_in.dial()
    expect_state(page, "Number 3 in the queue")
    page.wait_for_function("() => document.querySelector('#caller-disc meter').value > 0")
    assert not stand_in.received
    stand_in.send(type="session.queue_done")
    expect_state(page, "Listening")


def test_a_call_that_the_server_no_longer_has_is_explained(page, stand_in):
    stand_in.created |= {"session_id": "s", "resume_token": "t"}
    stand_in.dial()
    stand_in.latest("session.init")
    stand_in.greeting = {"type": "error", "error": {"code": "resume_failed"}}
    stand_in.socket.close(code=1011)
    expect_failure(page, "The call is gone")
    expect_devices_released(page)


def test_each_refusal_is_explained_with_when_to_try_again(page, stand_in):
    stand_in.greeting = {"type": "error", "error": {"code": "queue_full", "message": "No room.", "retry_after_s": 15}}
    stand_in.dial()
    expect_failure(page, "The server is full")
    expect_failure(page, "Try again in about 15 seconds.")
    expect_devices_released(page)
    codes = ["forbidden", "key_limit", "too_many_events", "idle_timeout", "call_timeout", "engine_restarting", "other"]
    titles = page.evaluate(
        """async (codes) => {
            const { explainFailure } = await import("./ui/explain.js");
            return codes.map((code) => explainFailure({ code }).title);
        }""",
        codes,
    )
    assert len(set(titles)) == len(codes)


def test_a_recording_and_a_coming_end_are_shown_for_as_long_as_they_hold(page, stand_in):
    page.add_init_script(SCRIPTED_MICROPHONE)
    stand_in.created["recording"] = True
    stand_in.start_call()
    recorded, ending = page.get_by_text("This call is being recorded"), page.locator("#ending")
    expect(recorded).to_be_visible()
    stand_in.send(type="session.warning", code="server_stopping", message="In 9 s.")
    stand_in.send(type="session.warning", code="idle_ending", message="In 5 s.")
    expect(ending).to_contain_text("In 5 s. To keep it")
    stand_in.delta("text", text="Still here")
    expect(ending).to_contain_text("In 9 s. Finish")
    press(page, "End call")
    expect(ending).to_be_hidden()
    expect(recorded).to_be_hidden()


def test_turns_in_a_row_keep_their_order_and_a_reply_at_its_limit_is_marked(page, stand_in):
    stand_in.start_call()
    stand_in.send(type="input.transcript", item_id="a", text="Two pizzas.", final=True)
    page.get_by_role("textbox").fill("Make that large.")
    press(page, "Send")
    stand_in.send(type="input.transcript", item_id="b", text="And a lemonade.", final=True, before={"text": 1})
    stand_in.delta("text", reply=1, text="That comes to")
    stand_in.delta("listen", reply=1, text="", incomplete=True)
    stand_in.delta("text", reply=2, text="Twenty.")
    stand_in.delta("listen", reply=2, text="")
    turns = page.locator("#transcript p")
    expect(turns).to_have_text(["Two pizzas.", "And a lemonade.", "Make that large.", "That comes to", "Twenty."])
    expect(turns).to_have_class(["caller"] * 3 + ["assistant incomplete", "assistant"])
    assert "length limit" in turns.nth(3).evaluate("turn => getComputedStyle(turn, '::after').content")


def test_warnings_of_lost_words_are_explained_one_at_a_time_and_trimming_only_once(page, stand_in):
    stand_in.start_call()
    for code, words in [
        ("context_trimmed", "no longer remembers"),
        ("text_cut", "only a part"),
        ("transcript_lost", "written down"),
        ("chat_failed", "could not answer"),
    ]:
        stand_in.send(type="session.warning", code=code, message="The server's words.")
        expect(page.locator("#warning")).to_contain_text(words)
    stand_in.send(type="session.warning", code="context_trimmed", message="The server's words.")
    stand_in.delta("text", text="Still here")
    expect(page.locator(".assistant")).to_have_text("Still here")
    expect(page.locator("#warning")).to_have_text("The assistant could not answer just now. Ask again in a moment.")


def test_a_dropped_call_is_explained_and_keeps_its_text(page, stand_in):
    stand_in.start_call()
    stand_in.delta("text", text="As I was saying")
    stand_in.socket.close(code=1011)
    expect_failure(page, "dropped")
    expect(page.get_by_role("log")).to_have_text("As I was saying")
    expect_devices_released(page)


def test_a_denied_microphone_is_explained(page, stand_in):
    page.context.clear_permissions()
    page.context.grant_permissions([])
    stand_in.dial()
    expect_failure(page, "microphone is blocked")


def test_a_missing_microphone_is_explained(page, stand_in):
    page.goto(stand_in.url)
    page.evaluate("""() => {
        navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException("", "NotFoundError"));
    }""")
    press(page, "Start call")
    expect_failure(page, "No microphone")


def test_an_unplugged_microphone_ends_the_call(page, stand_in):
    stand_in.start_call()
    page.evaluate("tap.microphones[0].dispatchEvent(new Event('ended'))")
    expect_failure(page, "microphone stopped")


def test_an_insecure_origin_is_explained_before_any_click(page, stand_in):
    # Loopback is always a secure context.
    page.add_init_script("Object.defineProperty(window, 'isSecureContext', { value: false })")
    page.goto(stand_in.url)
    expect_failure(page, "HTTPS")
    expect(page.locator("#call")).to_be_disabled()
