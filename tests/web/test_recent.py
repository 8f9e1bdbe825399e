"""The calls that the page keeps on the device."""

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect

from tests.web.browsing import PHONE, expect_state, press, saved, send, tone, wait_until

IN_DATABASE = """async (work) => {
    const settled = (request) => new Promise((resolve) => { request.onsuccess = () => resolve(request.result); });
    const request = indexedDB.open("duplex-server.calls", 1);
    request.onupgradeneeded = () => {
        request.result.createObjectStore("calls", { keyPath: "id" });
        request.result.createObjectStore("audio", { keyPath: ["call", "start"] });
    };
    const database = await settled(request);
    const transaction = database.transaction(["calls", "audio"], "readwrite");
    const [calls, audio] = [transaction.objectStore("calls"), transaction.objectStore("audio")];
    for (const call of work) {
        calls.put(call);
        audio.put({ call: call.id, start: 0, pcm16: new Blob([Int16Array.of(1, 2, 3, 4)]) });
    }
    const [stored, pieces] = await Promise.all([settled(calls.getAll()), settled(audio.getAllKeys())]);
    await new Promise((resolve) => { transaction.oncomplete = resolve; });
    database.close();
    return [stored, [...new Set(pieces.map(([call]) => call))]];
}"""


def database(page, *added):
    """The stored calls, and the ids of those with audio. It is written out here as format 1 has it."""
    return page.evaluate(IN_DATABASE, list(added))


def stored_call(number, **fields):
    at, turns = 1_700_000_000_000 + 3_600_000 * number, [{"side": "caller", "text": f"Call {number}"}]
    facts = {"began": at, "updated": at, "seconds": 1, "audioSeconds": 1, "transcribed": True, "turns": turns}
    return {"id": f"c{number}", "conversation": f"c{number}"} | facts | fields


def exchange(stand_in, question, answer):
    send(stand_in.page, question)
    stand_in.answer(answer)
    expect(stand_in.page.locator("#transcript p").last).to_have_text(answer)


def open_call(page, title):
    press(page, "Recent calls")
    entry = page.locator("details", has=page.locator("summary", has_text=title))
    entry.locator("summary").click()
    return entry


def delete(within, button="Delete"):
    press(within, button)
    press(getattr(within, "page", within), "Delete for good")


def test_a_finished_call_outlives_a_double_tap_the_next_call_a_reload_and_going_back(page, stand_in):
    page.set_viewport_size(PHONE)
    stand_in.engine["vision"] = True
    page.goto(stand_in.url)
    expect(page.locator("#kept-note")).to_contain_text("last 20 calls stay on this device, with up to 60 minutes")
    page.get_by_role("button", name="Start call").dblclick()
    expect_state(page, "Listening")
    exchange(stand_in, "<b>First</b>", "One.")
    stand_in.speak(tone(500, 0.5), reply=2)
    page.wait_for_function("() => tap.audibleSeconds > 0.45 && tap.silentSeconds > 0.2")
    page.evaluate("for (const id of ['call', 'call', 'continue', 'camera']) document.getElementById(id).click()")
    assert page.evaluate("[tap.contexts.length, document.body.dataset.state]") == [1, "ended"]
    press(page, "Start call")
    expect_state(page, "Listening")
    assert page.evaluate("document.body.dataset.source") == "none"
    exchange(stand_in, "Second", "Two.")
    wait_until(page, lambda: "Two." in str(database(page)))
    page.reload()
    page.goto("about:blank")
    page.go_back()

    entry = open_call(page, "First")
    expect(page.locator("summary .title")).to_have_text(["Second", "<b>First</b>"])
    expect(entry.locator("p")).to_have_text(["<b>First</b>", "One."])
    assert saved(entry, "Save transcript").read_text() == "You: <b>First</b>\nAssistant: One.\n"
    sound, rate = soundfile.read(saved(entry, "Save audio"))
    assert np.ptp(np.flatnonzero(np.abs(sound[:, 1]) > 0.01)) / rate == pytest.approx(0.5, abs=0.02)


def test_a_crash_leaves_the_call_with_its_reply_marked_as_cut(page, stand_in):
    other = stand_in.in_another_tab().page
    stand_in.start_call()
    send(page, "Tell me")
    stand_in.delta("text", text="Once upon")
    wait_until(other, lambda: "Once upon" in str(stored := database(other)) and stored[1])
    with page.expect_event("crash"), pytest.raises(Exception, match=r"crashed|ABORTED"):
        page.goto("chrome://crash")
    other.reload()
    entry = open_call(other, "Tell me")
    expect(entry.locator("p")).to_have_class(["caller", "assistant cut"])
    assert soundfile.info(saved(entry, "Save audio")).duration >= 2


def test_a_call_of_over_15_minutes_keeps_its_start(page, stand_in):
    stand_in.start_call()
    page.evaluate("""() => {
        WebSocket.prototype.send = () => {};
        for (let minute = 1; minute <= 16; minute++) {
            const sound = new Float32Array(60 * 16000).fill(minute / 32);
            tap.capture.port.onmessage({ data: [sound, sound] });
        }
    }""")
    press(page, "End call")
    assistant = soundfile.read(saved(page, "Save audio"), dtype="int16")[0][:, 1]
    assert np.array_equal(assistant[assistant > 0][:: 60 * 16_000], np.arange(1, 17) * 1024)


def test_calls_of_format_1_open_and_are_continued_as_one(page, stand_in):
    turns = [
        {"side": "caller", "text": "I am Ada."},
        {"side": "assistant", "text": "Hello,", "mark": "cut", "unheard": " Ada."},
        {"side": "caller", "text": "Lost", "mark": "unsent"},
    ]
    page.goto(stand_in.url)
    database(page, stored_call(1, turns=turns), stored_call(2, conversation="c1"), {"id": "damaged"})
    entry = open_call(page, "I am Ada.")
    expect(page.locator("summary")).to_have_count(1)
    assert soundfile.read(saved(entry, "Save audio"), dtype="int16")[0].tolist() == [[1, 2], [3, 4]] * 2
    press(entry, "Continue")
    expect_state(page, "Listening")
    assert stand_in.latest("session.init")["payload"]["history"] == [
        {"role": "user", "content": "I am Ada."},
        {"role": "assistant", "content": "Hello,"},
        {"role": "user", "content": "Call 2"},
    ]
    exchange(stand_in, "Who am I?", "Ada.")
    press(page, "End call")
    words = ["I am Ada.", "Hello, Ada.", "Lost", "Call 2", "Who am I?", "Ada."]
    expect(page.locator("#transcript p")).to_have_text(words)
    entry = open_call(page, "I am Ada.")
    expect(entry.locator("p")).to_have_text(words)
    delete(entry)
    expect(page.locator("#transcript p")).to_have_count(0)
    assert database(page) == [[{"id": "damaged"}], ["damaged"]]


def test_the_oldest_calls_go_and_before_them_their_audio(page, stand_in):
    page.goto(stand_in.url)
    database(page, *(stored_call(number, seconds=3000, audioSeconds=3000) for number in range(10, 30)))
    press(page, "Start call")
    expect_state(page, "Listening")
    press(page, "Recent calls")
    expect(page.locator("summary .title")).to_have_text(["No words", *(f"Call {n}" for n in range(29, 10, -1))])
    expect(page.locator("summary", has_text="no audio")).to_have_count(17)
    calls, with_audio = database(page)
    assert (len(calls), {"c28", "c29"}) == (20, {id for id in with_audio if len(id) == 3})


def test_deleting_forgets_a_call_in_every_tab_even_while_it_goes_on(page, stand_in):
    stand_in.start_call()
    exchange(stand_in, "A secret", "Noted.")
    press(page, "End call")
    other = stand_in.in_another_tab()
    entry = open_call(other.page, "A secret")
    press(entry, "Delete")
    press(other.page, "Cancel")
    assert len(database(page)[0]) == 1
    delete(entry)
    expect(page.locator("#after-call")).to_be_hidden()
    assert "secret" not in page.content()
    assert database(page) == [[], []]

    press(page, "Start call")
    expect_state(page, "Listening")
    exchange(stand_in, "Another secret", "Noted.")
    expect(other.page.locator("summary")).to_have_count(1)
    delete(other.page, "Delete all calls")
    expect(page.locator("#notices")).to_contain_text("This call was deleted")
    send(page, "A third secret")
    press(page, "End call")
    expect(page.locator("#transcript p")).to_have_count(0)
    assert database(page) == [[], []]


def test_calls_are_not_kept_if_the_user_says_so(page, stand_in):
    page.goto(stand_in.url)
    press(page, "Recent calls")
    page.get_by_label("Keep calls on this device").uncheck()
    stand_in.start_call()
    exchange(stand_in, "A secret", "Noted.")
    press(page, "End call")
    assert "A secret" in saved(page, "Save transcript").read_text()
    assert database(page) == [[], []]
    page.evaluate("dispatchEvent(new PageTransitionEvent('pagehide', { persisted: true }))")
    expect(page.locator("#transcript p")).to_have_count(0)


def test_a_full_store_is_told_of_and_the_call_can_still_be_saved_whole(page, stand_in):
    quota = {"origin": stand_in.url.removesuffix("/web/"), "quotaSize": 170_000}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    stand_in.start_call()
    expect(page.locator("#notices")).to_contain_text("no room to keep the whole call")
    exchange(stand_in, "Words", "They fit.")
    press(page, "End call")
    assert soundfile.info(saved(page, "Save audio")).duration >= 2
    wait_until(page, lambda: "They fit." in str(database(page)))
    page.reload()
    expect(open_call(page, "Words").get_by_role("button", name="Save audio")).to_be_disabled()


@pytest.mark.parametrize(
    "obstacle",
    [
        "Object.defineProperty(window, 'indexedDB', { get() { throw new DOMException('', 'SecurityError'); } })",
        "indexedDB.open('duplex-server.calls', 2).onsuccess = ({ target }) => target.result.close()",
    ],
    ids=["forbidden", "a later format"],
)
def test_a_store_that_cannot_be_used_is_told_of_beforehand_and_calls_last_with_the_page(page, stand_in, obstacle):
    page.add_init_script(obstacle)
    page.goto(stand_in.url)
    expect(page.locator("#kept-note")).to_contain_text("only until you leave this page")
    for words in ("First", "Second"):
        press(page, "Start call")
        expect(page.locator("#notices")).to_contain_text("not keeping the call")
        exchange(stand_in, words, "Noted.")
        press(page, "End call")
    entry = open_call(page, "First")
    assert "First" in saved(entry, "Save transcript").read_text()
    delete(entry)
    expect(page.locator("summary .title")).to_have_text(["Second"])
