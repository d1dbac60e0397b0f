import asyncio

from jobqueue.batch.bulk import Bulk


def run(callers, size=100, delay=0.0, concurrency=2):
    calls, at_once = [], []

    async def call(items):
        calls.append(items)
        at_once.append(at_once[-1] + 1 if at_once else 1)
        await asyncio.sleep(0)
        at_once.append(at_once[-1] - 1)
        return {item: -item for item in items if item != 13}

    async def main():
        return await callers(Bulk(call, size, delay, concurrency))

    return asyncio.run(main()), calls, max(at_once)


def test_requests_share_a_call_and_each_gets_its_own_results():
    results, calls, _ = run(lambda bulk: asyncio.gather(bulk([1, 2]), bulk([2, 13])))
    assert (results, calls) == ([{1: -1, 2: -2}, {2: -2}], [(1, 2, 13)])


def test_calls_keep_to_their_size_and_concurrency():
    results, calls, at_once = run(lambda bulk: bulk(range(100, 125)), size=4, concurrency=3)
    assert (len(results), [len(call) for call in calls], at_once) == (25, [4] * 6 + [1], 3)


def test_a_delay_gathers_later_requests_and_one_that_gives_up_harms_no_other():
    async def callers(bulk):
        first = asyncio.create_task(bulk([1]))
        for _ in range(10):
            await asyncio.sleep(0)
        first.cancel()
        return await bulk([2])

    assert run(callers, delay=0.2)[:2] == ({2: -2}, [(1, 2)])
