import asyncio
import logging
import math
import random

import pytest
from support.simulation import simulate

from jobqueue import Ending

FAULTS = ["down", "lost answers", "cancel fails", "blank status", "crash", "hang"]


@pytest.fixture(autouse=True)
def no_unexpected_errors(caplog):
    yield
    assert not [r for r in caplog.get_records("call") if "Unexpected" in r.getMessage()]


def warnings(caplog):
    return [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]


def disturb(world, rng):
    victims = list(world.queue.values())
    match rng.randrange(6):
        case 0:
            world.faults ^= {rng.choice(FAULTS)}
        case 1:
            world.faults.clear()
        case 2:
            world.room = rng.choice([math.inf, math.inf, 2, 5])
        case 3 if victims:
            world.end(rng.choice(victims), rng.choice(list(Ending)))
        case 4 if victims:
            world.requeue(rng.choice(victims))
        case _:
            world.queue_delay = rng.choice([0.01, 1, 5, 40])


@pytest.mark.parametrize("seed", range(60))
def test_whatever_happens_no_maximum_is_passed_it_converges_and_no_job_leaks(seed):
    rng = random.Random(seed)

    async def scenario(world):
        most = 0
        for _ in range(40):
            match rng.randrange(5):
                case 0:
                    world.scale(most := rng.randrange(8))
                case 1:
                    world.adapt(maximum=(most := rng.randrange(1, 8)), maximum_queued=3)
                case 2:
                    world.add_tasks(rng.randrange(100))
                case _:
                    disturb(world, rng)
            await asyncio.sleep(rng.choice([0.01, 0.3, 3, 30]))
            assert sum(not a.job.expiring for a in world.taking_work()) <= most

        world.faults.clear()
        world.room, world.queue_delay, world.limit = math.inf, 1, math.inf
        await asyncio.sleep(200)
        world.scale(3)
        world.add_tasks(1)
        await asyncio.sleep(200)
        assert len(world.queue) == len(world.taking_work()) == 3
        assert world.table.by_id.keys() == world.queue.keys()

        world.scale(6)
        world.faults |= rng.choice([set(), {"lost answers"}])
        await asyncio.sleep(rng.choice([0.01, 0.07, 1.1]))
        assert await world.close() == {}
        await asyncio.sleep(0.2)
        assert world.queue == {}

    simulate(scenario, limit=rng.choice([60, 150, math.inf]), startup_timeout=20, drain_timeout=20)


@pytest.mark.parametrize("seed", range(30))
def test_adaptive_scaling_never_drops_the_only_copy_of_data(seed):
    rng = random.Random(seed)

    async def scenario(world):
        scattered = set()
        world.adapt(maximum=5)
        for item in range(30):
            world.add_tasks(rng.choice([0, 1, 40]))
            await asyncio.sleep(rng.choice([0.5, 4, 20, 90]))
            if world.scatter(item):
                scattered.add(item)
            if rng.random() < 0.2:
                world.adapt(maximum=rng.randrange(1, 6))
        await asyncio.sleep(1000)
        assert world.data() == scattered != set()
        assert (world.waiting_tasks, world.restarted_tasks) == (0, 0)
        assert len(world.queue) in (1, 2)  # two during a handover

    simulate(scenario, limit=rng.choice([120, math.inf]), queue_delay=rng.choice([1, 10]))


@pytest.mark.parametrize("queue_delay", [1, 20])
def test_jobs_are_replaced_before_their_walltime_at_no_cost(queue_delay, caplog):
    async def scenario(world):
        world.scale(4)
        world.add_tasks(1200)
        await asyncio.sleep(queue_delay + 1)
        world.scatter("kept")
        await asyncio.sleep(605)
        assert (world.finished_tasks, world.restarted_tasks, world.data()) == (1200, 0, {"kept"})
        assert {job.ending for job in world.table.ended.values()} == {Ending.COMPLETED}

    simulate(scenario, limit=100, queue_delay=queue_delay)
    assert warnings(caplog) == []


def test_with_no_replacement_jobs_work_to_the_end_and_one_warning_says_what_goes(caplog):
    async def scenario(world):
        world.scale(2)
        world.add_tasks(2000)
        await asyncio.sleep(10)
        world.scatter("lost")
        world.queue_delay = 500
        await asyncio.sleep(985)
        assert len(world.taking_work()) == 2
        await asyncio.sleep(1600)
        assert (world.finished_tasks, world.restarted_tasks) == (2000, 0)

    simulate(scenario, limit=1000)
    [warning] = warnings(caplog)
    assert "No replacement" in warning
    assert "1 scattered item" in warning


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_forgotten_cluster_expires_with_one_warning_and_returns_with_a_task(adaptive, caplog):
    async def scenario(world):
        world.adapt(minimum=2) if adaptive else world.scale(2)
        world.add_tasks(1)
        await asyncio.sleep(3500)
        assert len(world.taking_work()) == 2
        await asyncio.sleep(1200)
        assert world.queue == {}
        asked = world.commands.total()
        await asyncio.sleep(5000)
        assert world.commands.total() == asked
        world.add_tasks(1)
        await asyncio.sleep(10)
        assert len(world.taking_work()) == 2

    simulate(scenario, limit=1000)
    assert ["renew_idle" in warning for warning in warnings(caplog)] == [True]


def test_drain_margin_overrides_the_margin():
    async def scenario(world):
        world.scale(1)
        world.add_tasks(1000)
        await asyncio.sleep(1000)
        first = world.table.ended["1"]
        return first.deadline - first.ended_at

    assert 290 < simulate(scenario, limit=1000, drain_margin=300) < 320


def test_status_calls_thin_out_and_stop_once_all_is_known():
    async def scenario(world):
        world.scale(50)
        await asyncio.sleep(30)
        assert 2 <= world.commands["status"] <= 15
        early = world.commands["status"]
        await asyncio.sleep(600)
        assert 15 <= world.commands["status"] - early <= 20
        await asyncio.sleep(500)
        settled = world.commands["status"]
        await asyncio.sleep(3000)
        assert (world.commands["status"], world.commands["submit"]) == (settled, 1)

    simulate(scenario, queue_delay=1000)


def test_three_cancels_within_ten_minutes_stop_submission_and_slower_ones_do_not():
    async def scenario(world):
        world.scale(4)
        for pause, expected in [(400, 4), (400, 4), (400, 4), (300, 4), (100, 3)]:
            await asyncio.sleep(pause)
            world.end(next(iter(world.queue.values())), Ending.CANCELLED)
            await asyncio.sleep(20)
            assert len(world.queue) == expected

    simulate(scenario)


def test_adaptive_scaling_caps_the_queue_and_withdraws_from_it_when_the_work_is_gone():
    async def scenario(world):
        world.adapt(maximum_queued=7)
        world.add_tasks(1000)
        await asyncio.sleep(60)
        assert len(world.queue) == 7
        world.waiting_tasks = 0
        await asyncio.sleep(10)
        assert world.queue == {}
        assert (world.commands["submit"], world.commands["cancel"]) == (1, 1)

    simulate(scenario, queue_delay=1000)


def test_an_idle_job_is_kept_about_as_long_as_a_new_one_would_take():
    async def scenario(world):
        world.adapt()
        world.add_tasks(1)
        await asyncio.sleep(100 + 90)
        assert len(world.taking_work()) == 1
        await asyncio.sleep(20)
        assert world.queue == {}

    simulate(scenario, queue_delay=100)
