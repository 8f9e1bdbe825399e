import asyncio

from hypothesis import given
from hypothesis import strategies as st

from duplex_model.minicpmo.cache.reserve import PageReserve


@given(st.lists(st.tuples(st.integers(1, 14), st.integers(0, 5), st.none() | st.integers(0, 9)), max_size=12))
def test_pages_are_lent_in_order_never_twice_and_all_come_back(requests):
    reserve, holding, served = PageReserve(10), {}, []

    async def wait(steps):
        for _ in range(steps):
            await asyncio.sleep(0)

    async def borrow(index, pages, steps):
        async with reserve.hold(pages):
            holding[index] = pages
            served.append(index)
            try:
                assert sum(holding.values()) <= 10 or len(holding) == 1
                await wait(steps)
            finally:
                del holding[index]

    async def run(index, pages, steps, cancelled_after):
        task = asyncio.create_task(borrow(index, pages, steps))
        if cancelled_after is not None:
            await wait(cancelled_after)
            task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() or task.result() is None

    async def main():
        await asyncio.gather(*(run(index, *request) for index, request in enumerate(requests)))
        await borrow(len(requests), 10, 0)

    asyncio.run(main())
    assert served == sorted(served)
    assert set(served) >= {index for index, request in enumerate(requests) if request[2] is None}
