"""The page against a stand-in server: what it shows, and how it explains failures."""

import pytest
from playwright.sync_api import expect

from tests.web.browsing import PHONE, expect_devices_released, expect_state, expect_to_fit, press, saved, send, tone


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
    assert saved(page, "Save transcript").read_text().splitlines() == [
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


def test_a_long_conversation_is_whole_and_its_newest_words_stay_in_view_on_a_phone(page, stand_in):
    page.set_viewport_size(PHONE)
    stand_in.start_call()
    # Sending this many through Playwright would take seconds.
    page.evaluate("""() => new Promise((resolve) => {
        const { send } = WebSocket.prototype;
        WebSocket.prototype.send = function () {
            WebSocket.prototype.send = send;
            for (let reply = 1; reply < 510; reply++) {
                const delta = { type: "response.output.delta", kind: "text", reply, text: `Turn ${reply}` };
                this.onmessage({ data: JSON.stringify(delta) });
            }
            resolve();
        };
    })""")
    stand_in.answer("start" + "x" * 10_000 + "end", reply=510)
    log = page.locator("#transcript")
    expect(log.locator("p").last).to_contain_text("end")
    page.wait_for_function("log => log.scrollHeight - log.scrollTop - log.clientHeight < 2", arg=log.element_handle())
    assert log.bounding_box()["height"] > 350
    expect_to_fit(page)
    press(page, "End call")
    lines = saved(page, "Save transcript").read_text().splitlines()
    assert (len(lines), lines[0], lines[-1]) == (510, "Assistant: Turn 1", f"Assistant: start{'x' * 10_000}end")


def test_a_paste_is_sent_whole_or_stays_in_its_box_with_the_limit(page, stand_in):
    stand_in.start_call()
    box = page.get_by_role("textbox", name="Message")
    box.focus()
    page.keyboard.insert_text("😀" * 4097)
    expect(page.locator("#notices")).to_contain_text("4,097 characters, and the limit is 4,096")
    box.press("Enter")
    expect(box).to_have_value("😀" * 4097)
    box.press("Backspace")
    expect(page.locator("#message-notice")).to_be_hidden()
    box.press("Enter")
    assert stand_in.latest("input.standalone")["contents"][0]["text"] == "😀" * 4096
    assert len(stand_in.events("input.standalone")) == 1

    send(page, "Short")
    stand_in.send(type="session.warning", code="bad_text", message="Too many tokens.")
    expect(page.locator(".caller")).to_have_class(["caller refused", "caller"])


def test_a_coming_reply_is_shown_until_it_begins_or_fails(page, stand_in):
    page.clock.install()
    stand_in.start_call()
    stand_in.send(type="input.transcript", item_id="a", text="Capital of France?", final=True)
    expect_state(page, "Thinking")
    stand_in.answer("Paris.")
    expect_state(page, "Listening")
    send(page, "And of Italy?")
    expect_state(page, "Thinking")
    stand_in.send(type="session.warning", code="chat_failed", message="")
    expect_state(page, "Listening")
    stand_in.send(type="input.transcript", item_id="b", text="Late.", before={"reply": 1, "response_id": "s-1"})
    expect(page.locator(".caller")).to_have_count(3)
    assert page.locator("#state").text_content() == "Listening"
    send(page, "Hello?")
    expect_state(page, "Thinking")
    page.clock.fast_forward(45_000)
    assert page.locator("#state").text_content() == "Listening"


@pytest.mark.parametrize("width", [320, 360])
def test_everything_fits_a_phone_with_the_camera_on_and_large_text(page, stand_in, width):
    page.set_viewport_size({"width": width, "height": 640})
    page.context.new_cdp_session(page).send("Page.setFontSizes", {"fontSizes": {"standard": 21}})
    stand_in.engine["vision"] = True
    stand_in.start_call()
    assert page.evaluate("getComputedStyle(document.documentElement).fontSize") == "21px"
    for button in ("Camera", "Mute"):
        press(page, button)
    expect(page.get_by_role("button", name="Switch camera")).to_be_visible()
    stand_in.answer("Hello")
    expect_apart(page, "button, #preview, .discs, #state, #transcript, .tool span", 14)
    press(page, "End call")
    press(page, "Camera")
    expect(page.get_by_role("button", name="Switch camera")).to_be_visible()
    expect_apart(page, "button, #preview, .discs, #state, #transcript", 13)


def expect_apart(page, selector, at_least):
    """They are on the screen, and none lies over another that does not hold it."""
    count, faults = page.locator(selector).evaluate_all("""all => {
        const shown = all.filter((each) => each.checkVisibility());
        const faults = shown.flatMap((one) => {
            const a = one.getBoundingClientRect();
            const outside = a.left < 0 || a.top < 0 || a.right > innerWidth || a.bottom > innerHeight;
            const under = shown.filter((other) => {
                const b = other.getBoundingClientRect();
                const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
                const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
                return !one.contains(other) && !other.contains(one) && across > 0.5 && down > 0.5;
            });
            return outside || under.length ? [one.id || one.className] : [];
        });
        return [shown.length, faults];
    }""")
    assert (faults, count >= at_least) == ([], True)
    expect_to_fit(page)


def test_the_keyboard_starts_and_ends_a_text_only_call(page, stand_in):
    stand_in.engine["speech"] = False
    page.goto(stand_in.url)
    for _ in ("Recent calls", "Details", "Settings", "The conversation", "Start call"):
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


@pytest.mark.parametrize(("status", "words"), [(503, "not ready"), (502, "cannot be reached")])
def test_a_start_that_found_no_server_is_explained_and_the_page_recovers(page, stand_in, status, words):
    stand_in.ready_status = status
    page.clock.install()
    page.clock.pause_at(2**31)
    stand_in.dial()
    expect_failure(page, words)
    stand_in.ready_status = 200
    page.clock.run_for(2000)
    expect_state(page, "Ready when you are")
    expect(page.get_by_role("alert")).to_be_hidden()
    press(page, "Start call")
    expect_state(page, "Listening")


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


def test_a_queue_that_falls_silent_is_noticed_in_seconds(page, stand_in):
    stand_in.greeting = {"type": "session.queued", "position": 3}
    page.clock.install()
    page.clock.pause_at(2**31)
    stand_in.dial()
    for position in (2, 1):
        expect_state(page, f"Number {position + 1} in the queue")
        page.clock.run_for(9000)
        stand_in.send(type="session.queue_update", position=position)
    expect_state(page, "Number 1 in the queue")
    page.clock.run_for(10_000)
    expect_failure(page, "place in the queue was lost")
    expect_devices_released(page)


def test_a_message_that_an_outage_kept_from_the_server_is_marked(page, stand_in):
    stand_in.created |= {"session_id": "s", "resume_token": "t"}
    page.clock.install()
    page.clock.pause_at(2**31)
    stand_in.start_call()
    send(page, "Confirmed")
    stand_in.send(type="session.ack", seq=stand_in.latest("input.standalone")["seq"])
    send(page, "On its way")
    page.clock.run_for(5000)
    expect_state(page, "Reconnecting")
    expect(page.locator("#ending-shown")).to_contain_text("ends in 29 s unless the connection comes back")
    send(page, "Typed meanwhile")
    expect(page.locator(".caller")).to_have_class(["caller", "caller unsent", "caller unsent"])
    page.clock.run_for(40_000)
    expect_failure(page, "dropped")
    assert "not sent" in page.locator(".caller").last.evaluate("turn => getComputedStyle(turn, '::after').content")
    page.clock.resume()
    assert saved(page, "Save transcript").read_text().splitlines() == [
        "You: Confirmed",
        "You: On its way [not sent]",
        "You: Typed meanwhile [not sent]",
    ]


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
    stand_in.created["recording"] = True
    page.clock.install()
    page.clock.pause_at(2**31)
    stand_in.start_call()
    recorded, ending = page.get_by_text("This call is being recorded"), page.locator("#ending-shown")
    expect(recorded).to_be_visible()
    stand_in.send(type="session.warning", code="server_stopping", message="The call ends within 600 s.")
    stand_in.send(type="session.warning", code="idle_ending", message="It ends in 30 s.")
    expect(ending).to_contain_text("idle, and ends in 30 s")
    page.wait_for_function("() => document.querySelector('#caller-disc meter').value > 0.2", polling=50)
    page.clock.run_for(12_000)
    expect(ending).to_contain_text("idle, and ends in 18 s")
    stand_in.send(type="session.warning", code="idle_lifted", message="The call is no longer idle.")
    expect(ending).to_contain_text("stopping, and the call ends in 9:48")
    expect(page.locator("#warning")).to_be_hidden()
    press(page, "End call")
    expect(ending).to_be_hidden()
    expect(recorded).to_be_hidden()


def test_every_time_limit_counts_down_above_the_drawers(page, stand_in):
    page.set_viewport_size(PHONE)
    page.clock.install()
    page.clock.pause_at(2**31)
    stand_in.start_call()
    for code, seconds, drawer in [("call_ending", 30, "Settings"), ("pause_ending", 20, "Recent calls")]:
        press(page, drawer)
        stand_in.send(type="session.warning", code=code, message=f"The call ends in {seconds} s.")
        ending = page.get_by_role("dialog").locator("#ending-shown")
        expect(ending).to_contain_text(f"in {seconds} s")
        page.clock.run_for(1000)
        expect(ending).to_contain_text(f"in {seconds - 1} s")
        ending.click()  # which fails if anything covers it
        press(page, "Done")
    stand_in.send(type="session.unpaused")
    expect(page.locator("main #ending-shown")).to_contain_text("time limit in 28 s")
    press(page, "Settings")
    stand_in.send(type="error", error={"code": "call_timeout"})
    expect(page.get_by_role("dialog")).to_contain_text("The call reached its time limit.")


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


@pytest.mark.parametrize(
    ("error", "words"),
    [(None, "microphone is blocked"), ("NotFoundError", "No microphone"), ("NotReadableError", "could not be opened")],
)
def test_a_call_without_a_microphone_is_typed_and_its_replies_are_heard(page, stand_in, error, words):
    page.context.clear_permissions()
    page.context.grant_permissions([])
    if error:
        page.add_init_script(
            f"navigator.mediaDevices.getUserMedia = () => Promise.reject(new DOMException('', '{error}'))"
        )
    stand_in.dial()
    expect_state(page, "Typed call")
    expect(page.locator("#notices")).to_contain_text(words)
    send(page, "Hello")
    assert stand_in.latest("input.standalone")["contents"][0]["text"] == "Hello"
    stand_in.latest("frame")  # silence, without which a full-duplex model would stand still
    stand_in.speak(tone(500, 0.3))
    page.wait_for_function("() => tap.audibleSeconds > 0.2")


def test_a_call_outlives_its_microphone_and_can_take_it_back(page, stand_in):
    stand_in.start_call()
    page.evaluate("tap.microphones[0].dispatchEvent(new Event('ended'))")
    expect_state(page, "Typed call")
    expect(page.locator("#notices")).to_contain_text("microphone stopped")
    press(page, "Use mic")
    expect_state(page, "Listening")
    expect(page.locator("#microphone-notice")).to_be_hidden()
    press(page, "Mute")
    assert not page.evaluate("tap.microphones[1].enabled")
    press(page, "Unmute")
    assert page.evaluate("tap.microphones[1].enabled")


def test_an_insecure_origin_is_explained_before_any_click(page, stand_in):
    # Loopback is always a secure context.
    page.add_init_script("Object.defineProperty(window, 'isSecureContext', { value: false })")
    page.goto(stand_in.url)
    expect_failure(page, "HTTPS")
    expect(page.locator("#call")).to_be_disabled()
