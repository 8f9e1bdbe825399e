import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from duplex_model.minicpmo.cache.context import Context, KeptUnit, Window
from duplex_model.minicpmo.cache.pages import SCRATCH_SLOT, PagePool

CAPACITY = 12


def small_pool(**options):
    return PagePool(CAPACITY, 2, (1,), torch.float32, torch.device("cpu"), **options)


def place(pages):
    (slots,) = pages.pool.place([pages])
    for move in pages.pool.take_moves():
        move()
    return slots


class PagesAgainstLists(RuleBasedStateMachine):
    """Each page is stamped when it is made, and must read back the same through forks, cuts and offloading."""

    def __init__(self):
        super().__init__()
        self.pool, self.stamp = small_pool(), 0
        self.lists = [(self.pool.new(), [])]

    def one(self, data):
        return self.lists[data.draw(st.integers(0, len(self.lists) - 1))]

    @rule(data=st.data())
    def grow(self, data):
        pages, stamps = self.one(data)
        count = data.draw(st.integers(0, CAPACITY - len(pages)))
        pages.grow(count)
        new = list(range(self.stamp, self.stamp + count))
        slots = place(pages)
        self.pool.data[:, slots[len(stamps) :], 0] = torch.tensor(new, dtype=torch.float32)
        self.stamp += count
        stamps += new

    @precondition(lambda self: len(self.lists) < 6)
    @rule(data=st.data(), start=st.integers(0, CAPACITY))
    def fork(self, data, start):
        pages, stamps = self.one(data)
        self.lists.append((pages.fork(start), stamps[start:]))

    @rule(data=st.data(), start=st.integers(0, CAPACITY), count=st.integers(0, 4))
    def cut(self, data, start, count):
        pages, stamps = self.one(data)
        pages.splice(start, start + count)
        del stamps[start : start + count]

    @rule(data=st.data())
    def read(self, data):
        pages, stamps = self.one(data)
        slots = place(pages)
        assert SCRATCH_SLOT not in slots
        assert self.pool.data[:, slots, 0].tolist() == [stamps, stamps]

    @invariant()
    def only_named_pages_are_in_use(self):
        named = len({stamp for _, stamps in self.lists for stamp in stamps})
        assert self.pool.pages_in_use == named
        assert self.pool.pages_offloaded >= named - CAPACITY

    def teardown(self):
        for pages, _ in self.lists:
            pages.clear()
        assert (self.pool.pages_in_use, self.pool.pages_offloaded) == (0, 0)
        assert len(set(self.pool.place([self.pool.new(CAPACITY)])[0])) == CAPACITY


TestPagesAgainstLists = PagesAgainstLists.TestCase


def test_an_idle_calls_pages_make_way_for_those_of_live_calls():
    now = [0.0]
    pool = small_pool(clock=lambda: now[0])
    idle, live = pool.new(7), [pool.new(5), pool.new(5)]
    place(idle)
    for now[0] in range(10, 20):
        for pages in live:
            place(pages)
    assert pool.pages_moved == pool.pages_offloaded == 5


def test_a_batch_larger_than_the_pool_is_refused_and_harms_no_page():
    pool = small_pool()
    kept = pool.new(3)
    pool.data[:, pool.place([kept])[0]] = 7
    with pytest.raises(MemoryError, match="12 pages"):
        pool.place([pool.new(CAPACITY + 1)])
    assert (pool.data[:, pool.place([kept])[0]] == 7).all()


@given(
    st.lists(st.integers(3, 90), max_size=40),
    st.integers(1, 200),
    st.floats(0, 1),
    st.none() | st.integers(1, 6),
)
def test_a_window_keeps_the_newest_units_at_their_positions(lengths, high, low_share, max_units):
    window, pool = Window(high, int(high * low_share), max_units, previous_tokens=3), small_pool()
    prompt = pool.new(10)
    context, position_of, end = Context(prompt, prompt.fork()), {}, 10
    for index, length in enumerate(lengths):
        context.pages.grow(length)
        position_of.update(zip(context.pages.ids[-length:].tolist(), range(end, end + length), strict=True))
        end += length
        context.units += (KeptUnit(length, (index,)),)
        if eviction := context.due(window):
            context.evict(eviction, pool.new(10))
        gone = index + 1 - len(context.units)
        assert len(context) == 10 + sum(lengths[gone : index + 1]) <= max(high, 10)
        assert len(context.units) <= (max_units or np.inf)
        assert context.previous == tuple(range(gone))[-3:]
        assert [position_of[page] for page in context.pages.ids[10:]] == list(range(context.offset + 10, end))
    context.clear()
    assert pool.pages_in_use == 0
