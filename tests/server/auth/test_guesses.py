"""Wrong keys beside the holders of right ones, in simulated time."""

import asyncio
import itertools
import pickle
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from duplex_server import limits
from duplex_server.auth.access import Access
from duplex_server.auth.guesses import GuessLimiter, Source
from duplex_server.auth.keys import Key, Owner
from duplex_server.auth.tokens import issue_token
from duplex_server.errors import Cause, EndOfCallError
from duplex_server.options import ServerOptions
from tests.clock import simulate, simulated
from tests.server.auth.test_access import KEY as STRONG
from tests.server.auth.test_access import connection

WEAK = "hunter2"
TOKEN = issue_token(Key(WEAK), 2**40)
ACCESS = pickle.dumps(Access(ServerOptions(api_key=WEAK), STRONG))
TURN_S = 1 / limits.WRONG_KEYS_PER_S


async def ask(access, key, resuming=False, **source):
    """The verdict, and the seconds that it took."""
    clock = asyncio.get_running_loop().time
    began = clock()
    try:
        verdict, _ = await access.caller_of(connection(key, **source), resuming=resuming)
    except EndOfCallError as refusal:
        verdict = refusal.cause
    return verdict, clock() - began


async def flooded(source=lambda number: {}, connections=150):
    """A server on which each of these connections tries one wrong key after another, and the verdicts so far."""
    access, verdicts, numbers = pickle.loads(ACCESS), Counter(), itertools.count()

    async def keep_trying():
        for number in numbers:
            verdict, _ = await ask(access, f"wrong{number}", **source(number))
            verdicts[verdict] += 1
            await asyncio.sleep(0.05)

    access.guessers = [asyncio.create_task(keep_trying()) for _ in range(connections)]
    await asyncio.sleep(2.01)
    return access, verdicts


@pytest.mark.parametrize("source", [lambda n: {}, lambda n: {"address": f"10.0.{n // 256}.{n % 256}"}])
@simulated
async def test_no_number_of_connections_or_addresses_gets_more_answers_than_the_rate(source, caplog):
    _, verdicts = await flooded(source)
    assert verdicts[Cause.UNAUTHORISED] == limits.WRONG_KEY_BURST + 2 * limits.WRONG_KEYS_PER_S
    assert verdicts[Cause.WRONG_KEYS] > 1000
    assert caplog.text.count("Wrong keys are arriving") == 1


@simulated
async def test_a_guesser_cannot_tell_the_right_key_before_its_turn():
    for connections, expected in ((50, (Owner(), Cause.UNAUTHORISED)), (150, (Cause.WRONG_KEYS,) * 2)):
        answers = [await ask((await flooded(connections=connections))[0], key) for key in (WEAK, "hunter3")]
        (right, right_s), (wrong, wrong_s) = answers
        assert (right, wrong) == expected
        assert right_s == pytest.approx(wrong_s, abs=0.01)


@simulated
async def test_strong_keys_tokens_and_resumes_never_wait_even_at_the_guessers_address():
    access, _ = await flooded()
    assert [await ask(access, STRONG), await ask(access, TOKEN), await ask(access, WEAK, True)] == [(Owner(), 0)] * 3
    assert await ask(access, None) == (Cause.UNAUTHORISED, 0)


@simulated
async def test_a_resume_names_a_wrong_key_only_within_the_rate():
    access = pickle.loads(ACCESS)
    verdicts = Counter([(await ask(access, "wrong", True))[0] for _ in range(100)])
    assert verdicts == {Cause.UNAUTHORISED: limits.WRONG_KEY_BURST, Owner("?"): 100 - limits.WRONG_KEY_BURST}


@pytest.mark.parametrize(
    ("guesser", "holder"),
    [
        (lambda n: {"address": "192.0.2.1", "x_forwarded_for": str(n)}, {"address": "192.0.2.2"}),
        (lambda n: {"address": f"2001:db8::{n:x}"}, {"address": "2001:db8:1::1"}),
        (lambda n: {"x_forwarded_for": f"{n}, 192.0.2.1"}, {"x_forwarded_for": "192.0.2.2"}),
    ],
    ids=["direct", "ipv6", "behind a proxy"],
)
@simulated
async def test_a_weak_key_from_elsewhere_waits_for_one_guess_at_most(guesser, holder):
    access, _ = await flooded(guesser)
    verdicts, waits_s = zip(*await asyncio.gather(*(ask(access, WEAK, **holder) for _ in range(30))), strict=True)
    assert set(verdicts) == {Owner()}
    assert max(waits_s) <= 2 * TURN_S


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2), st.booleans(), st.integers(1, 60), st.booleans())))
def test_everyone_is_answered_in_bounded_room_and_nothing_stays(bursts):
    async def run():
        limiter, tasks = GuessLimiter(), []
        for network, forwarded_for, is_right, count, leaves in bursts[:12]:
            source = Source(str(network), str(forwarded_for))
            tasks += [asyncio.create_task(limiter.take_turn(source, is_right=is_right)) for _ in range(count)]
            await asyncio.sleep(0.13)
            if leaves:
                tasks[-1].cancel()
            assert sum(len(line) for each in limiter._lines.values() for line in each.values()) <= limits.WAITING_KEYS
        await asyncio.sleep((limits.WAITING_KEYS + 1) * TURN_S)
        assert all(task.cancelled() or isinstance(task.exception(), EndOfCallError | None) for task in tasks)
        assert (limiter._lines, limiter._waiting) == ({}, 0)

    simulate(run())
