import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.cascade.llm.remote.stream_parsers import CallParser, EventParser
from duplex_model.cascade.llm.remote.thoughts import ThoughtFilter
from duplex_model.cascade.llm.remote.written_calls import WrittenCalls
from duplex_model.engine import Tool

ROME = {"city": "Rome", "days": 2}
ARGUMENTS = json.dumps(ROME)
CALL = json.dumps({"name": "weather", "arguments": ROME})
TOOLS = [Tool("weather", parameters={"properties": {"city": {"type": "string"}}}), Tool("time")]


def cut(whole, data):
    edges = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=len(whole))))
    return [whole[start:end] for start, end in zip([0, *edges], [*edges, len(whole)], strict=True)]


@given(
    st.lists(st.lists(st.text("a: é\u2028😀", max_size=5), min_size=1, max_size=3), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.data(),
)
def test_events_survive_any_cutting_and_any_line_ending(events, newline, mark, data):
    stream = mark
    for lines in events:
        for line in lines:
            stream += f"data: {line}\n" + data.draw(st.sampled_from(["", ": ping\n", "event: data\n", "database: 1\n"]))
        stream += "\n"
    parser = EventParser()
    chunks = cut((stream + "data: unfinished\n").replace("\n", newline).encode(), data)
    expected = ["\n".join(lines) for lines in events if "".join(lines).strip(" ")]
    assert [event for chunk in chunks for event in parser.feed(chunk)] == expected


PLAIN = st.sampled_from(["word ", "1 < 2 ", "<th ", "[1] ", "{a} ", "`x` ", "é\n", "<b>", '{"name": "Ada"} '])
THOUGHTS = st.sampled_from(
    [
        *(f"<{tag}>Hm <b> </thin </{tag}>" for tag in ("think", "thinking", "reasoning", "Thought", "seed:think")),
        "[THINK]Hm[/THINK]",
        "<think>Hm <reasoning>so</reasoning> yes</think>",
        "<|channel>thought\nHm<channel|>",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>",
    ]
)


def without_thoughts(pieces, **options):
    thoughts = ThoughtFilter(**options)
    return "".join(map(thoughts.feed, pieces)) + thoughts.finish(cut_short=False)


@given(st.lists(st.tuples(PLAIN, THOUGHTS | st.just(""))), st.sampled_from(["", "<thinking>Hm"]), st.data())
def test_thoughts_are_removed_wherever_the_text_is_cut(parts, unfinished, data):
    text = "".join(map("".join, parts)) + unfinished
    assert without_thoughts(cut(text, data)) == "".join(plain for plain, _ in parts)


@given(st.lists(PLAIN).map("".join), st.lists(PLAIN).map("".join), st.data())
def test_a_thought_that_the_template_opened_is_removed(thought, answer, data):
    assert without_thoughts(cut(f"{thought}</think>{answer}", data), maybe_open=True) == answer
    assert without_thoughts(cut(answer, data), maybe_open=True) == answer


def test_ordinary_text_is_not_held_back():
    for text in ("It", " is 1 < 2", " [sic]", " {so}."):
        assert WrittenCalls(TOOLS).feed(ThoughtFilter().feed(text)) == text


def written(pieces):
    parser = WrittenCalls(TOOLS)
    text = "".join(map(parser.feed, pieces)) + parser.finish()
    return text, [(name, json.loads(arguments)) for name, arguments in parser.calls], parser.unreadable


FORMS = [
    f"<tool_call>\n{CALL}\n</tool_call>",
    f"<tool_call>{json.dumps({'name': 'weather', 'arguments': ARGUMENTS})}</tool_call>",
    f"<tool_calls><tool_call>{CALL}</tool_call></tool_calls>",
    f"<TOOLCALL>[{CALL}]</TOOLCALL>",
    f"[TOOL_CALLS] [{CALL}]",
    f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}",
    f"[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}",
    f'<|python_tag|>{{"name": "weather", "parameters": {ARGUMENTS}}}<|eom_id|>',
    f'{{"type": "function", "name": "weather", "parameters": {ARGUMENTS}}};',
    f'{{"type": "function", "function": {CALL}}}',
    f"[{CALL}]",
    f"```json\n{json.dumps(json.loads(CALL), indent=2)}\n```",
    f"<function=weather>{ARGUMENTS}</function>",
    "<tool_call>\n<function=weather>\n<parameter=city>\nRome\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
    "</function>\n</tool_call>",
    "<tool_call>weather\n<arg_key>city</arg_key><arg_value>Rome</arg_value>"
    "<arg_key>days</arg_key><arg_value>2</arg_value>\n</tool_call>",
    "[weather(city='Rome', days=2)]",
    '<|tool_call_start|>[weather(city="Rome", days=2)]<|tool_call_end|>',
    '```tool_code\nweather(city="Rome", days=2)\n```',
]


@pytest.mark.parametrize("form", FORMS)
def test_a_written_call_is_found_and_not_spoken(form):
    assert written(f"Wait. {form}\n{form}") == ("Wait. ", [("weather", ROME)] * 2, False)


@given(st.lists(st.tuples(PLAIN, st.sampled_from(FORMS) | st.just("")), max_size=5), st.data())
def test_text_and_calls_are_divided_wherever_they_are_cut(parts, data):
    calls = [("weather", ROME) for _, form in parts if form]
    assert written(cut("".join(map("".join, parts)), data)) == ("".join(plain for plain, _ in parts), calls, False)


def test_a_closing_tag_inside_an_argument_does_not_end_the_call():
    arguments = {"city": "</tool_call>"}
    call = json.dumps({"name": "weather", "arguments": arguments})
    assert written([f"<tool_call>{call}</tool_call>"]) == ("", [("weather", arguments)], False)


def test_a_closing_tag_without_a_call_is_not_spoken():
    assert written(["Done.</tool", "_call> Bye."]) == ("Done. Bye.", [], False)


@pytest.mark.parametrize(
    "broken",
    [
        f"<tool_call>{CALL[:-3]}",
        CALL[:-3],
        "[TOOL_CALLS]",
        "<tool_call>Sure thing",
        "[weather(city=open('x'))]",
        "<tool_call>" + "[" * 3000,
    ],
    ids=range(6),
)
def test_a_broken_call_is_not_spoken(broken):
    assert written([f"Wait. {broken}"]) == ("Wait. ", [], True)


@given(st.lists(st.sampled_from(FORMS).flatmap(lambda form: st.slices(len(form)).map(form.__getitem__))), st.data())
def test_any_text_is_divided_in_the_same_way_however_it_is_cut(fragments, data):
    def divided(pieces):
        parser = WrittenCalls(TOOLS)
        return "".join(map(parser.feed, pieces)) + parser.finish(), parser.calls

    assert divided(cut("".join(fragments), data)) == divided(["".join(fragments)])


def part(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def parsed(parts):
    parser = CallParser({"weather", "time", "timer"})
    for each in parts:
        parser.feed([each])
    return [(name, json.loads(arguments)) for name, arguments in parser.finish()]


@given(
    st.lists(st.tuples(st.sampled_from(["weather", "time", "timer"]), st.sampled_from([ROME, {"a": {}}])), max_size=4),
    st.sampled_from([lambda number: number, lambda _: 0, lambda _: None]),
    st.sampled_from([lambda number: f"call_{number}", lambda _: None]),
    st.sampled_from(["once", "repeated", "in pieces"]),
    st.booleans(),
    st.data(),
)
def test_streamed_calls_are_joined_however_a_server_marks_them(calls, index, call_id, names, repeats_id, data):
    parts = []
    for number, (name, arguments) in enumerate(calls):
        again = call_id(number) if repeats_id else None
        first, *rest = [name[:2], name[2:]] if names == "in pieces" else [name]
        opening, *pieces = filter(None, cut(json.dumps(arguments), data))
        parts.append(part(index(number), call_id(number), first, None if rest else opening))
        parts += [part(index(number), again, piece, opening) for piece in rest]
        parts += [part(index(number), again, name if names == "repeated" else "", piece) for piece in pieces]
    assert parsed(parts) == calls


@pytest.mark.parametrize(
    "parts",
    [
        [part(0, "x", "weather", ""), part(0, "x", "weather", ARGUMENTS), part(0, "x", "weather", "")],
        [part(0, "x", "weather", "{}"), part(0, "x", "weather", ARGUMENTS)],
        [part(0, "x", "weather", ARGUMENTS[:5]), part(0, arguments=ARGUMENTS[5:]), part(0, "x", "weather", ARGUMENTS)],
        [part(0, "x", "wea", ""), part(0, "x", "weather", ARGUMENTS[:5]), part(0, "x", "weather", ARGUMENTS)],
        [part(0, "x", "weather"), part(0, "y", "", ARGUMENTS[:5]), part(0, "z", "", ARGUMENTS[5:])],
        [part(0, "x"), part(0, name="weather"), part(0, arguments=ROME)],
    ],
    ids=["repeated name", "placeholder", "summary", "cumulative", "an id a piece", "an object"],
)
def test_one_call_stays_one(parts):
    assert parsed(parts) == [("weather", ROME)]


def test_interleaved_calls_at_one_index_are_told_apart_by_id():
    parts = [part(0, "x", "weather", '{"a"'), part(0, "y", "weather", '{"b"')]
    parts += [part(0, "x", None, ": 1}"), part(0, "y", None, ": 2}"), part(0, "z", "time"), part(0, "w", "time")]
    assert parsed(parts) == [("weather", {"a": 1}), ("weather", {"b": 2}), ("time", {}), ("time", {})]
