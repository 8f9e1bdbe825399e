import threading

from hypothesis import given
from hypothesis import strategies as st

from duplex_model.tokenising import RememberedCounts, may_fit, tokenise
from duplex_model.tools import longest_fit


async def test_only_a_short_text_is_tokenised_on_the_event_loop():
    here = threading.get_ident()
    assert [await tokenise(threading.get_ident, size) == here for size in (100, 1000)] == [True, False]


def test_a_text_is_too_long_by_its_bytes():
    assert [may_fit(letter * 16_000, 2048) for letter in ("a", "\U0001f600")] == [True, False]


def test_counts_are_remembered_without_the_words_and_within_a_bound():
    counted = []
    count = RememberedCounts(lambda text: counted.append(text) or len(text))
    assert ([count(text) for text in ("secret", "", "secret", "")], counted) == ([6, 0, 6, 0], ["secret", ""])
    assert "secret" not in repr(count._counts)
    assert all(count(str(number)) == len(str(number)) for number in range(20_000))
    assert len(count._counts) <= 8192


@given(st.integers(0, 70_000), st.integers(-1, 70_000))
def test_a_cut_keeps_all_that_fits_at_a_cost_that_follows_what_is_kept(most, room):
    tried = []
    kept = longest_fit(most, lambda length: tried.append(length) or length <= room)
    assert kept == max(0, min(most, room))
    assert sum(tried) <= 30 * max(kept, 256)
