from collections import deque
from concurrent.futures import Future
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from duplex_model.errors import StartupError
from duplex_model.minicpmo.cache import host
from duplex_model.minicpmo.cache.context import Context, KeptUnit, Window
from duplex_model.minicpmo.cache.host import SCRATCH_SLOT
from duplex_model.minicpmo.cache.pages import PagePool

CAPACITY = 12


def small_pool(**options):
    return PagePool(CAPACITY, 2, (1,), torch.float32, torch.device("cpu"), **options)


def place(pages):
    (slots,) = pages.pool.place([pages])
    pages.pool.wait()
    pages.pool.end_batch()
    return slots


class LateThread:
    """Carries out a job, and those before it, only when it is told to or waited for."""

    def __init__(self):
        self.waiting = deque()

    def submit(self, run):
        future = Future()
        future.result = partial(self.finish, future)
        self.waiting.append((run, future))
        return future

    def finish(self, future):
        while not future.done():
            self.step()

    def step(self):
        run, future = self.waiting.popleft()
        future.set_result(run())


class PagesAgainstLists(RuleBasedStateMachine):
    """Each page is stamped when it is made, and must read back the same through forks, cuts and parking.

    A batch reads and writes only when it ends, and moves happen at any time after they start.
    """

    @initialize(pinned_pages=st.sampled_from([0, 9, 60]))
    def start(self, pinned_pages):
        self.mover, self.patch, self.now = LateThread(), pytest.MonkeyPatch(), 0
        self.patch.setattr(host, "_mover", lambda device: host._Mover(self.mover, self.mover, None))
        self.patch.setattr(host, "_LEAST_BLOCKS", 4)
        self.pool, self.stamp = small_pool(pinned_pages=pinned_pages, clock=lambda: self.now), 0
        self.lists, self.batch = [(self.pool.new(), []) for _ in range(3)], None

    def one(self, data):
        """Not the batch's list, whose owner is waiting."""
        return data.draw(st.sampled_from([each for each in self.lists if not self.batch or each is not self.batch[0]]))

    @rule(data=st.data())
    def begin_batch(self, data):
        self.end_batch()
        pages, stamps = each = self.one(data)
        count = data.draw(st.integers(0, CAPACITY - len(pages)))
        pages.grow(count)
        (slots,) = self.pool.place([pages])
        assert SCRATCH_SLOT not in slots
        self.batch = each, slots, list(stamps), list(range(self.stamp, self.stamp + count))
        stamps += self.batch[-1]
        self.stamp += count

    @rule()
    def end_batch(self):
        if self.batch:
            (_, slots, old, new), self.batch = self.batch, None
            self.pool.wait()
            self.pool.data[:, slots[len(old) :], 0] = torch.tensor(new, dtype=torch.float32)
            assert self.pool.data[:, slots, 0].tolist() == [old + new] * 2
            self.pool.end_batch()

    @precondition(lambda self: self.batch)
    @rule()
    def hang_up_in_mid_batch(self):
        (pages, stamps), slots, old, new = self.batch
        pages.clear()
        stamps.clear()
        self.batch = self.batch[0], slots[len(old) :], [], new  # what it reads no longer matters

    @rule(data=st.data())
    def fetch(self, data):
        pages, stamps = self.one(data)
        if self.pool.fetch(pages) and data.draw(st.booleans()):
            if move := self.pool.arrival(pages):
                move.result()
            assert self.pool.data[0, self.pool._slots[pages.ids], 0].tolist() == stamps

    @rule(data=st.data(), seconds=st.sampled_from([0, 1, 5]))
    def rest(self, data, seconds):
        self.one(data)[0].rest()
        self.now += seconds

    @precondition(lambda self: self.mover.waiting)
    @rule()
    def move(self):
        self.mover.step()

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

    @precondition(lambda self: not self.batch)
    @invariant()
    def only_named_pages_are_in_use(self):
        named = len({stamp for _, stamps in self.lists for stamp in stamps})
        assert self.pool.pages_in_use == named
        assert self.pool.pages_parked >= named - CAPACITY

    def teardown(self):
        try:
            self.end_batch()
            for pages, stamps in self.lists:
                slots = place(pages)
                assert self.pool.data[0, slots, 0].tolist() == stamps
                pages.clear()
            assert (self.pool.pages_in_use, self.pool.pages_parked) == (0, 0)
            assert self.pool._host._is_free.all()
            assert len(self.pool._host._blocks) == self.pool._host._pinned
            assert len(set(place(self.pool.new(CAPACITY)))) == CAPACITY
        finally:
            self.patch.undo()


TestPagesAgainstLists = PagesAgainstLists.TestCase


@pytest.mark.parametrize("seed", range(6))
def test_calls_with_snapshots_keep_their_pages_while_the_pinned_memory_is_full(seed):
    """Longer than the machine above can go, so that a snapshot is parked while its call's copies are being dropped."""
    rng, now = np.random.default_rng(seed), [0]
    pool = PagePool(32, 1, (1,), torch.int64, torch.device("cpu"), pinned_pages=20, clock=lambda: now[0])
    lists = [(pool.new(), []) for _ in range(4)]
    for step in range(600):
        (pages, stamps), other = lists[rng.integers(4)], rng.integers(4)
        now[0] += rng.integers(3)
        pages.grow(count := rng.integers(min(8, 30 - len(pages)) + 1))
        slots, new = place(pages), range(100 * step, 100 * step + count)
        assert pool.data[0, slots[: len(stamps)], 0].tolist() == stamps
        pool.data[0, slots[len(stamps) :], 0] = torch.tensor(new, dtype=torch.int64)
        stamps += new
        if rng.random() < 0.3:
            old, lists[other] = lists[other], (pages.fork(), list(stamps))
            old[0].clear()
        elif rng.random() < 0.3:
            pages.splice(0, cut := rng.integers(30))
            del stamps[:cut]


def test_an_idle_calls_pages_make_way_for_those_of_live_calls():
    now = [0.0]
    pool = small_pool(clock=lambda: now[0])
    idle, live = pool.new(7), [pool.new(5), pool.new(5)]
    place(idle)
    for now[0] in range(10, 20):
        for pages in live:
            place(pages)
    assert pool.pages_moved == pool.pages_parked == 7


def test_calls_that_take_turns_move_little_more_than_they_must(monkeypatch):
    """Of 40 sliding windows the device holds 25, and two are in use at a time. So at least 15.8 travel a second."""
    now = [0.0]
    monkeypatch.setattr(host, "_BLOCK_BYTES", 25)
    pool = PagePool(25 * 380, 1, (1,), torch.uint8, torch.device("cpu"), pinned_pages=9000, clock=lambda: now[0])
    calls = [pool.new(360 + index) for index in range(40)]
    for pages in 2 * calls:  # a burst, which parks every list in turn
        place(pages)
    for pages in calls:
        pages.rest()
    for second in range(30):
        if second == 10:
            pool.pages_moved = 0
        for index, pages in enumerate(calls):
            now[0] = second + index / 40
            assert pool.fetch(pages)
            pages.grow(2)
            place(pages)
            pages.splice(0, 40 * (len(pages) > 400))
            calls[index - 1].rest()
    assert 15 <= pool.pages_moved / 20 / 380 <= 1.25 * 15.8
    assert len(pool._host._blocks) == 9000 / 25


def test_a_batch_that_parks_a_list_does_not_wait_for_its_newest_pages_to_be_copied(monkeypatch):
    mover = LateThread()
    monkeypatch.setattr(host, "_mover", lambda device: host._Mover(mover, mover, None))
    pool = small_pool(pinned_pages=40)
    travelling, other = pool.new(8), pool.new(8)
    for pages in (travelling, other, travelling):
        place(pages)
    travelling.grow(4)
    place(travelling)
    travelling.rest()
    pool.place([pool.new(3)])
    pool.wait()
    assert mover.waiting


def test_a_backlog_for_the_link_pushes_no_more_lists_off_the_device(monkeypatch):
    mover = LateThread()
    monkeypatch.setattr(host, "_mover", lambda device: host._Mover(mover, mover, None))
    pool = PagePool(20 * 100, 1, (1,), torch.uint8, torch.device("cpu"), pinned_pages=9000, clock=lambda: 0)
    calls = [pool.new(200) for _ in range(20)]
    for pages in calls:
        place(pages)
        pages.rest()
    parked = [pages for pages in calls if pool.is_parked(pages)]
    waiting = [pages for pages in parked if not pool.fetch(pages)]
    assert (len(parked), len(waiting)) == (10, 7)
    assert sum(pool.is_parked(pages) for pages in calls if pages not in parked) == 3
    pool.arrival(parked[0]).result()
    assert pool.fetch(waiting[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_full_size_pages_come_back_from_pinned_and_ordinary_memory(dtype):
    pool = PagePool(1000, 36, (2, 8, 128), dtype, torch.device("cuda"), pinned_pages=1200)
    data, lists = pool.data.view(torch.uint8), [pool.new(count) for count in (900, 700, 800)]
    contents = [torch.randint_like(data[:, : len(pages)], 256) for pages in lists]
    for pages, content in zip(lists, contents, strict=True):
        data[:, place(pages)] = content
        torch.cuda.synchronize()
    assert len(pool._host._blocks) > pool._host._pinned > 0
    for pages, content in 2 * list(zip(lists, contents, strict=True)):
        assert torch.equal(data[:, place(pages)], content)


def test_a_fetch_takes_no_room_from_a_call_in_mid_unit():
    now = [0]
    pool = small_pool(clock=lambda: now[0])
    parked, busy = pool.new(8), pool.new(8)
    for pages in (parked, busy):
        place(pages)
    with busy.busy():
        now[0] = 60
        assert not pool.fetch(parked)
    assert not pool.fetch(parked)
    busy.rest()
    assert pool.fetch(parked)
    assert (pool.is_parked(parked), pool.is_parked(busy)) == (False, True)


def test_a_machine_that_refuses_to_pin_memory_parks_in_ordinary_memory(monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(host.HostPages, "_new_block", Mock(side_effect=RuntimeError("CUDA error: out of memory")))
        pool = small_pool(pinned_pages=20)
    parked = pool.new(8)
    pool.data[:, place(parked)] = 7
    pool.data[:, place(pool.new(CAPACITY))] = 0
    assert (pool.data[:, place(parked)] == 7).all()
    assert "--host-memory" in caplog.text


def test_a_gpu_that_cannot_reach_pinned_memory_says_what_to_pass(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(host.HostPages, "_new_block", lambda self, pinned: torch.empty(1, 2, 1))
    monkeypatch.setattr(host.HostPages, "_copy_pinned", Mock(side_effect=RuntimeError("an illegal memory access")))
    with pytest.raises(StartupError, match=r"illegal memory access.*--host-memory 0"):
        small_pool(pinned_pages=4)


def test_after_a_failed_move_no_batch_reads_the_pool():
    pool = small_pool()
    place(pool.new(8))
    pool._host._new_block = lambda pinned: torch.empty(1, 5, 5)
    with pytest.raises(RuntimeError, match="Pages were lost"):
        place(pool.new(8))
    with pytest.raises(RuntimeError, match="Pages were lost"):
        place(pool.new(1))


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
