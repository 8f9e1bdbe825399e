"""Keys, tokens and other sites."""

import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.requests import HTTPConnection

from duplex_model.errors import StartupError
from duplex_server.auth.access import Access
from duplex_server.auth.keys import Key, Owner, read_keys
from duplex_server.auth.tokens import issue_token
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.options import ServerOptions
from duplex_server.server import listen
from tests.clock import simulate

KEY = "s3cr3t-key-that-is-long-enough-to-need-no-stretching"
FILE = '# Ours\n[ann]\nkey = "ann-0123456789abcdef"\nmax_calls = 2\n\n["Zoë B"]\nkey = "zoe-0123456789abcdef"\n'


def connection(key=None, subprotocols=(), address="127.0.0.1", **headers):
    headers = {"host": "127.0.0.1:8000", **headers} | ({} if key is None else {"authorization": f"Bearer {key}"})
    raw = [(name.replace("_", "-").encode(), value.encode(errors="replace")) for name, value in headers.items()]
    return HTTPConnection(
        {"type": "websocket", "headers": raw, "subprotocols": list(subprotocols), "client": (address, 1)}
    )


def verdict(access, *arguments, resuming=False, **headers):
    try:
        return simulate(access.caller_of(connection(*arguments, **headers), resuming=resuming)).owner
    except EndOfCallError as refusal:
        return refusal.cause


@given(st.text(), st.lists(st.text() | st.text().map("bearer.{}".format) | st.text().map("bearer.ek_{}".format)))
def test_nothing_but_the_key_passes(offered, subprotocols):
    access = Access(ServerOptions(api_key=KEY))
    assert verdict(access, offered, subprotocols) == verdict(access, None, subprotocols) == Cause.UNAUTHORISED
    assert verdict(access, f" {KEY}", subprotocols) == verdict(Access(ServerOptions()), offered) == Owner()


@pytest.mark.parametrize("start", ["bearer.", "openai-insecure-api-key."])
def test_a_token_places_calls_until_it_expires_and_does_nothing_else(start):
    access, key = Access(ServerOptions(api_key=KEY), clock=lambda: 1000), Key(KEY)
    live, expired = [start + issue_token(key, 1001)], [start + issue_token(key, 1000)]
    assert verdict(access, None, live) == verdict(access, None, expired, resuming=True) == Owner()
    assert verdict(access, None, expired) == Cause.UNAUTHORISED
    assert verdict(access, issue_token(Key("another"), 2000)) == Cause.UNAUTHORISED
    with pytest.raises(EndOfCallError, match="only places calls"):
        simulate(access.key_of(connection(issue_token(key, 2000))))


def test_a_token_with_any_letter_changed_is_refused():
    access, token = Access(ServerOptions(api_key=KEY), clock=lambda: 0), issue_token(Key(KEY), 10)
    changed = (token[:at] + ("B" if token[at] == "A" else "A") + token[at + 1 :] for at in range(len(token)))
    assert {verdict(Access(ServerOptions(api_key=KEY)), each) for each in changed} == {Cause.UNAUTHORISED}
    assert verdict(access, token) == Owner()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_named_keys_have_their_own_limits_however_the_file_was_saved(tmp_path, encoding, newline):
    (path := tmp_path / "keys").write_bytes(FILE.replace("\n", newline).encode(encoding))
    access = Access(ServerOptions(api_key=KEY, api_keys=path), clock=lambda: 0)
    offered = ("ann-0123456789abcdef", issue_token(Key("zoe-0123456789abcdef"), 1), KEY)
    assert [verdict(access, key) for key in offered] == [Owner("ann", 2), Owner("Zoë B"), Owner()]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "has no keys"),
        ("[a]\nkey = SECRET", "at line 2"),
        ("SECRET", "not valid TOML"),
        ('a = "SECRET"', "Entry 1"),
        ('[a]\nkey = "SECRET"\nmax_call = 1', "only `max_calls`"),
        ('[a]\nkey = "SECRET"\nmax_calls = 0', "1 or more"),
        ('[a]\nkey = "SECRET SECRET"', "without spaces"),
        ('[a]\nkey = "SECRET"\n[b]\nkey = "SECRET"', "the same"),
    ],
)
def test_a_bad_file_is_refused_by_its_fault_and_without_its_keys(tmp_path, content, cause):
    (path := tmp_path / "keys").write_text(content)
    with pytest.raises(StartupError, match=cause) as raised:
        Access(ServerOptions(api_keys=path))
    assert "SECRET" not in str(raised.value)


@given(
    st.binary()
    | st.lists(st.sampled_from([*FILE.splitlines(True), "[", "key = 1\n"])).map(lambda x: "".join(x).encode())
)
def test_any_file_gives_keys_or_a_reason(tmp_path_factory, data):
    (path := tmp_path_factory.getbasetemp() / "any-keys").write_bytes(data)
    try:
        assert all(key.secret.encode() in data for key in read_keys(path))
    except StartupError as error:
        assert str(path) in error.cause  # noqa: PT017


def test_an_empty_key_does_not_open_the_server():
    with pytest.raises(StartupError, match="The API key must"):
        Access(ServerOptions(api_key=" "))


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"host": "localhost:8000", "origin": "http://localhost:5173"}, True),
        ({"host": "[::1]:8000", "origin": "http://[::1]:8000"}, True),
        ({"host": "192.168.1.5:8000", "origin": "http://192.168.1.5:8000"}, True),
        ({"host": f"{socket.gethostname()}:8000"}, True),
        ({"host": "Voice.example.com:443", "origin": "https://voice.example.com"}, True),
        ({"origin": "https://app.example.com"}, True),
        ({"origin": "https://app.example.com.other.test"}, False),
        ({"origin": "http://app.example.com"}, False),
        ({"origin": "http://127.0.0.1.other.test"}, False),
        ({"origin": "http://203.0.113.5"}, False),
        ({"origin": "null"}, False),
        ({"origin": "http://["}, False),
        ({"host": "other.test:8000", "origin": "http://other.test:8000"}, False),
        ({"host": "other.test@127.0.0.1"}, False),
        ({"x_forwarded_for": "203.0.113.5"}, False),
    ],
)
def test_another_site_cannot_use_a_server_without_keys(headers, allowed):
    options = ServerOptions(allow_host=("https://voice.example.com/",), allow_origin=("https://APP.example.com:443/",))
    assert verdict(Access(options), **headers) == (Owner() if allowed else Cause.FORBIDDEN)


def test_with_keys_only_a_list_restricts_sites():
    foreign = {"host": "other.test", "origin": "https://third.test", "x_forwarded_for": "203.0.113.5"}
    assert verdict(Access(ServerOptions(api_key=KEY)), KEY, **foreign) == Owner()
    for listed in ({"allow_host": ("a.test",)}, {"allow_origin": ("https://a.test",)}):
        assert verdict(Access(ServerOptions(api_key=KEY, **listed)), KEY, **foreign) == Cause.FORBIDDEN
    assert verdict(Access(ServerOptions(no_auth=True, allow_host=("*",), allow_origin=("*",))), **foreign) == Owner()


def test_an_address_beyond_loopback_is_not_bound_without_keys_or_consent(monkeypatch, caplog):
    monkeypatch.setattr(socket, "create_server", lambda address, **_: address[0])
    assert listen("localhost", 0, Access(ServerOptions())) == "127.0.0.1"
    with pytest.raises(StartupError, match="--no-auth"):
        listen("0.0.0.0", 0, Access(ServerOptions()))
    assert listen("0.0.0.0", 0, Access(ServerOptions(api_key=KEY))) == "0.0.0.0"
    assert "no authentication" not in caplog.text
    listen("0.0.0.0", 0, Access(ServerOptions(no_auth=True)))
    assert "no authentication" in caplog.text
