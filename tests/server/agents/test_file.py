import codecs
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_model.errors import StartupError
from duplex_server.agents.catalogue import Agents
from duplex_server.agents.file import Agent, read_agents
from duplex_server.options import ServerOptions
from tests.serving import ROOT

EXAMPLE = ROOT / "examples/booking/agents.toml"
AGENT = '[booking]\ninstructions = "Book."\n'
TOOL = f'{AGENT}[[booking.tools]]\nname = "look"\nurl = "http://127.0.0.1/a"\n'


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip().replace("\ngreeting = ", "\n\t greeting=").encode(),
    ],
)
def test_the_example_reads_the_same_however_it_was_saved(saved, tmp_path):
    (path := tmp_path / "agents.toml").write_bytes(saved(EXAMPLE.read_text()))
    assert read_agents(path) == read_agents(EXAMPLE)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no agents"),
        ('instructions = "Book."', "'instructions' stands above the first agent's heading"),
        ('[[booking]]\ninstructions = "Book."', "double brackets"),
        ("[booking]\ninstructions = \u201cBook.\u201d", "line 2: it has curly quotes"),
        ("[booking]\ninstructions\u00a0= 'Book.'", "line 2: it has a no-break space"),
        ('[booking]\ninstructions = "C:\\menus"', "line 2: write a backslash as two"),
        (AGENT * 2, "line 3: that name was given before"),
        ('["my agent"]\ninstructions = "Book."', "'my agent' cannot name an agent"),
        ("[booking]", r"instructions of \[booking\] is missing"),
        ('[booking]\ninstructions = " "', r"instructions of \[booking\] is empty"),
        ('[booking]\nInstruction = "Book."', "'Instruction', which may mean instructions"),
        (f'{AGENT}can_hang_up = "true"', r"can_hang_up of \[booking\] must be true or false"),
        (f'{AGENT}webhook = "app.example.com/calls"', r"webhook of \[booking\] must be a whole address"),
        (f'{AGENT}webhook = "http://a b/"', "must be a whole address"),
        (f'{AGENT}timezone = "Paris"', "must name a time zone"),
        (f"{AGENT}reminder_seconds = 5", "no reminder to say"),
        (f'{AGENT}reminder = "Hello?"\nreminder_seconds = nan', "reminder_seconds of"),
        (f'{AGENT}[booking.tools]\nname = "look"', "double brackets"),
        (f'{AGENT}[[booking.tools]]\nname = "look"', r"url of tool 1 of \[booking\] is missing"),
        (f'{AGENT}[[bookings.tools]]\nname = "look"\nurl = "http://a"', r"no agent \[bookings\]"),
        (f'{TOOL}greeting = "Hi."', r"agent's greeting, which must stand above the first \[\[booking.tools\]\]"),
        (
            f'{TOOL}[booking.tools.parameters]\ntype = "object"\nwebhook = "http://a"',
            "webhook, which must stand higher",
        ),
        (f"{TOOL}[booking.tools.parameters.properties]\ntimeout_seconds = 5", "timeout_seconds, which must stand"),
        (f'{TOOL}[booking.tools.parameters.properties.day]\ngreeting = "Hi."', "greeting, which must stand higher"),
        (f'{TOOL}parameters = {{ properties = {{}}, require = ["day"] }}', "'require', which may mean required"),
        (f'{AGENT}language = "English"', "must be a code"),
        (f'{AGENT}voice = "No Such"', "must be a voice's name"),
        (f"{AGENT}can_hang_up = True", "line 3: .* lower case"),
        (f"{AGENT}reminder_seconds = 1,5", "line 3: .* point"),
        ("[my agent]", "line 1: a heading has no spaces"),
        (f'{AGENT}[[tools]]\nname = "look"', "lacks its agent's name"),
        (AGENT.encode("utf-16-le").decode(), "not UTF-8"),
        (TOOL + TOOL.removeprefix(AGENT), "two tools called look"),
        (f'{TOOL}parameters = {{ time = {{ type = "string" }} }}', "under `properties`"),
        (f'{TOOL}parameters = {{ properties = {{}}, required = ["time"] }}', "requires 'time'"),
        (f"{TOOL}parameters = {{ properties.day.default = 2026-01-01 }}", "parameters of tool 1 .* needs quotes"),
    ],
)
def test_a_mistake_is_named_with_its_place(text, words, tmp_path):
    (path := tmp_path / "agents.toml").write_text(text)
    with pytest.raises(StartupError, match=words) as refusal:
        read_agents(path)
    assert str(path) in refusal.value.cause


@given(st.data())
def test_a_damaged_file_is_read_or_refused_with_a_message(tmp_path_factory, data):
    lines = EXAMPLE.read_text().splitlines()
    at = data.draw(st.integers(5, len(lines) - 1))
    value = data.draw(
        st.sampled_from(["1", "[]", "[1]", "{}", "true", "''", "2026-01-01", "[[]]", "'\x00'", "{a = 1}"])
    )
    lines[at] = data.draw(st.sampled_from(["", lines[at][:-1], f"{lines[at].partition('=')[0]}= {value}"]))
    (path := tmp_path_factory.getbasetemp() / "damaged.toml").write_text("\n".join(lines))
    try:
        outcome = "booking" in read_agents(path)
    except StartupError as refusal:
        outcome = str(path) in refusal.cause
    assert outcome


def test_the_date_is_that_of_the_agents_time_zone():
    agent = Agent(instructions="{date} at { Time }, {name}", timezone="Asia/Tokyo")
    now = datetime(2026, 12, 31, 20, 5, tzinfo=UTC)
    assert agent.dated(agent.instructions, now) == "Friday, January 1, 2027 at 5:05 AM, {name}"


def test_without_a_secret_the_server_keeps_one_of_its_own(tmp_path):
    options = ServerOptions(agents=EXAMPLE, data_dir=tmp_path / "new")
    first, second = Agents.load(options), Agents.load(options)
    stored = tmp_path / "new/webhook-secret"
    assert first.key == second.key == stored.read_bytes().strip()
    assert stored.stat().st_mode & 0o777 == 0o600
