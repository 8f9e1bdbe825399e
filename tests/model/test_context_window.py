"""The rule for what a full context leaves out, and the history's own limits."""

from hypothesis import given
from hypothesis import strategies as st

from duplex_model.context_window import CONTEXT_TRIMMED, LATE_RESULT, SYSTEM_TRIMMED, ContextWindow, readable
from duplex_model.engine import Remove, ToolCall
from duplex_model.history import MOST_CHARACTERS, MOST_ITEMS, History, Item
from duplex_model.tools import TEXT_CUT

ROOM = 200


def cost(item):
    return len(item.text) + 2


def items_of(*sizes):
    return [
        Item(str(at), role, chr(65 + at) * size, ToolCall(str(at), "f", "{}") if role == "tool" else None)
        for at, (role, size) in enumerate(sizes)
    ]


def read(*sizes):
    window = ContextWindow()
    fit = window.fit(items_of(*sizes), cost, ROOM)
    return [(item.role, len(item.text)) for item in fit.items], window.keep(fit)


def test_earlier_exchanges_go_first_and_an_answer_goes_with_its_question():
    sizes = ("system", 20), ("user", 90), ("assistant", 9), ("user", 40), ("assistant", 9), ("user", 40)
    assert read(*sizes) == ([sizes[0], *sizes[3:]], [CONTEXT_TRIMMED])


def test_a_short_result_stays_whole_and_long_ones_share_the_rest():
    sizes = ("user", 18), ("tool", 500), ("tool", 8), ("tool", 300)
    assert read(*sizes) == ([("user", 18), ("tool", 58), ("tool", 8), ("tool", 58)], [TEXT_CUT])


def test_system_items_keep_half_of_the_room_against_a_long_turn():
    sizes = ("system", 90), ("system", 90), ("user", 500)
    assert read(*sizes) == ([("system", 90), ("user", 98)], [CONTEXT_TRIMMED, SYSTEM_TRIMMED])
    assert read(*sizes[:2], ("user", 10))[1] == []


def test_a_result_that_follows_further_words_says_that_its_call_came_before_them():
    call = ToolCall("1", "book", "{}")
    asked, made = Item("a", "user", "Book it."), Item("b", "assistant", "", call)
    change, result = Item("c", "user", "No, wait."), Item("d", "tool", "Booked.", call)
    assert [item.text for item in readable([asked, made, change, result])][1:] == ["No, wait.", LATE_RESULT, "Booked."]
    assert readable([asked, made, result, change]) == [asked, result, change]


ROLES = st.sampled_from(["user", "user", "assistant", "assistant", "tool", "system"])


@given(st.lists(st.tuples(ROLES, st.integers(1, 30) | st.integers(1, 300)), max_size=30))
def test_any_call_fits_keeps_its_order_and_is_warned_of_each_loss(sizes):
    window, items, missing = ContextWindow(), items_of(*sizes), set()
    for count in range(1, len(items) + 1):
        history = items[:count]
        notices = window.make_room(history[:-1], cost, ROOM)
        fit = window.fit(history, cost, ROOM)
        assert [item.id for item in window.fit(history, cost, ROOM).items] == [item.id for item in fit.items]
        notices += window.keep(fit)
        assert fit.size == sum(map(cost, fit.items)) <= ROOM
        assert [item.id for item in fit.items] == sorted((item.id for item in fit.items), key=int)
        whole = {item.id for item in fit.items if item.text == items[int(item.id)].text}
        before, missing = missing, {item.id for item in readable(history)} - whole
        assert notices or missing <= before
        assert history[-1].role == "system" or fit.items[-1].id == history[-1].id


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 20)), max_size=40))
def test_a_copy_that_applies_the_edits_has_the_same_order(steps):
    copy = History(scale=2)
    history = History(copy.apply)
    for inserts, place in steps:
        chosen = [None, *history][place % (len(list(history)) + 1)]
        if inserts:
            history.insert(Item(history.new_id()), chosen)
        elif chosen:
            history.remove(chosen.id)
        assert [item.id for item in copy] == [item.id for item in history]


def test_a_full_history_forgets_its_oldest_items_and_system_items_last():
    edits = []
    history = History(edits.append)
    for number in range(MOST_ITEMS + 1):
        history.append(Item(str(number), "user" if number else "system", "x"))
    assert [edit for edit in edits if isinstance(edit, Remove)] == [Remove("1", forgotten=True)]
    history.append(Item("long", text="x" * (MOST_CHARACTERS - 2)))
    assert [item.id for item in history] == ["0", str(MOST_ITEMS), "long"]
    for number in range(MOST_ITEMS):
        history.append(Item(f"rule {number}", "system"))
    history.append(Item("question"))
    history.append(Item("answer", "assistant"))
    assert [item.id for item in history][-2:] == ["question", "answer"]
