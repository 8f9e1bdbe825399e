import base64
import hashlib
import hmac
import pickle
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server.auth.keys import Key, Keys, Owner
from duplex_server.auth.tokens import Token, check_token, issue_token

KEY, OTHER = Key("hunter2"), Key("another")
EARLIER_TOKEN = "ek_nCMMFXZdANJJawAAAACzq4C7RaFKXbOpQvzcJ0CbtyDqzuYRqF7w9z8O2zhRFpsSXzMoiWCP"  # from another process


def test_a_token_names_the_key_that_signed_it():
    assert check_token(issue_token(KEY, 5), Keys([OTHER, KEY])) == Token(KEY, 5)
    assert check_token(issue_token(KEY, 5), Keys([OTHER])) is None


def test_a_token_works_on_any_server_with_its_key_under_any_name():
    renamed = Key("hunter2", Owner("ann"))
    assert check_token(EARLIER_TOKEN, Keys([renamed])) == Token(renamed, 1_800_000_000)


@pytest.mark.parametrize("text", ["", "ek_", "ek_天", EARLIER_TOKEN[:12], EARLIER_TOKEN[:-4], KEY.secret])
def test_anything_else_is_refused(text):
    assert check_token(text, Keys([KEY])) is None


@pytest.mark.parametrize("secret", ["hunter2", "correct-horse-battery-staple", "password" * 6])
def test_all_that_a_token_shows_of_a_guessable_key_has_been_through_scrypt(secret):
    data = base64.urlsafe_b64decode(issue_token(Key(secret), 5)[3:])
    slow = hashlib.scrypt(secret.encode(), salt=b"duplex-server key 1", n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    assert data[:6] == hmac.digest(slow, b"id", "sha256")[:6]
    assert data[-32:] == hmac.digest(hmac.digest(slow, b"token signature", "sha256"), data[:-32], "sha256")


def test_only_startup_is_slow_and_not_for_a_long_key(monkeypatch):
    monkeypatch.delattr(hashlib, "scrypt")
    keys = pickle.loads(pickle.dumps(Keys([replace(KEY, owner=Owner("ann")), Key("0123456789abcdef" * 3)])))
    assert check_token(issue_token(keys.find("hunter2"), 5), keys).key.owner.name == "ann"


@given(st.binary(min_size=1, max_size=200), st.data())
def test_a_tokens_claims_can_be_neither_read_nor_changed_nor_taken_off(claims, data):
    keys = Keys([key := Key("0123456789abcdef" * 2)])
    token = issue_token(key, 5, claims + b"a prompt")
    assert check_token(token, keys) == (key, 5, claims + b"a prompt")
    assert re.fullmatch(r"ek_[\w-]+", token)
    raw = bytearray(base64.urlsafe_b64decode(token[3:] + "=="))
    assert b"a prompt" not in raw
    stripped = raw[:22] + raw[-32:]
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1
    assert [check_token(f"ek_{base64.urlsafe_b64encode(each).decode()}", keys) for each in (raw, stripped)] == [
        None
    ] * 2
