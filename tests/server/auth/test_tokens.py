import pytest

from duplex_server.auth.keys import Key
from duplex_server.auth.tokens import Token, check_token, issue_token

KEY, OTHER = Key("a-key-of-this-test"), Key("another")
RELEASED_TOKEN = "ek_ANJJawAAAACdexlto5bl6mIvg6AKLWrb6ArDIon9M4O5eGPQuttPWx-CavPQslB6"


def test_a_token_names_the_key_that_signed_it():
    assert check_token(issue_token(KEY, 5), [OTHER, KEY]) == Token(KEY, 5)
    assert check_token(issue_token(KEY, 5), [OTHER]) is None


def test_a_token_from_the_first_release_is_accepted():
    assert check_token(RELEASED_TOKEN, [KEY]) == Token(KEY, 1_800_000_000)


@pytest.mark.parametrize("text", ["", "ek_", "ek_天", RELEASED_TOKEN[:-4], "ek_B" + RELEASED_TOKEN[4:], KEY.secret])
def test_anything_else_is_refused(text):
    assert check_token(text, [KEY]) is None
