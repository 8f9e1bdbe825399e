"""From flags and variables to `ServerOptions`."""

import pickle
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from duplex_model.options import declarations
from duplex_server.options import ServerOptions
from duplex_server.options.flags import with_server_flags


def parse(line, **variables):
    """The options that a command line gives, or the message that refuses it."""
    app, parsed = typer.Typer(rich_markup_mode=None), []
    app.command()(with_server_flags(lambda options: parsed.append(options)))
    unset = {f"DUPLEX_{declared.name.upper()}": None for declared in declarations(ServerOptions)}
    result = CliRunner().invoke(app, line, env=unset | variables)
    assert result.exit_code == (0 if parsed else 2)
    return parsed[0] if parsed else " ".join(result.output.split())


def test_without_flags_the_declared_defaults_apply():
    assert parse("") == ServerOptions()


def test_a_flag_overrides_its_variable():
    options = parse("--port 1 --data-dir d --log-format json", DUPLEX_PORT="2", DUPLEX_FRONT_ENDS="3")
    assert options == ServerOptions(port=1, data_dir=Path("d"), log_format="json", front_ends=3)
    assert pickle.loads(pickle.dumps(options)) == options


def test_a_list_may_be_repeated_or_use_commas():
    assert parse("--allow-host 'a, b' --allow-host c").allow_host == ("a", "b", "c")


def test_sharing_listens_on_every_address_unless_one_is_given():
    assert parse("--share").host == "0.0.0.0"
    assert parse("--share --host 127.0.0.1").host == "127.0.0.1"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--front-ends 0", "--front-ends"),
        ("--front-ends 65", "--front-ends"),
        ("--idle-seconds nan", "give a number, 0 or more."),
        ("--record-days 0", "give a number above 0."),
        ("--log-format xml", "is not one of 'text', 'json'"),
        ("--tls-key k", "it needs --tls-cert."),
        ("--stun-server turn:a", "such as stun.example.com:3478"),
        ("--turn-server turn:me:password@a", "with no user or password"),
        ("--turn-server turn:a", "it needs DUPLEX_TURN_SECRET."),
        ("--webrtc-relay", "it needs --turn-server."),
        ("--no-auth --share", "it contradicts"),
    ],
)
def test_a_bad_value_is_refused_with_its_cause(line, message):
    assert message in parse(line)
