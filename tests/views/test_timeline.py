import re

from jobqueue.snapshot import Sample
from jobqueue.views.timeline import chart

SAMPLES = [Sample(0, 0, 0), Sample(250, 4, 0), Sample(500, 1, 3), Sample(1000, 0, 2)]


def test_there_is_no_chart_before_the_first_job():
    assert chart([], 10) is None
    assert chart([Sample(0, 0, 0)], 10) is None


def test_queued_jobs_are_stacked_on_running_ones_and_the_last_change_shows():
    drawn = chart(SAMPLES, 1000)
    assert drawn.peak == 4
    assert re.findall(r"V(\d+)", drawn.total) == ["100", "0", "0", "50", "100"]
    assert re.findall(r"V(\d+)", drawn.running) == ["100", "100", "25", "50", "100"]
    _, quarter, half, whole, end = map(int, re.findall(r"H(\d+)", drawn.total))
    assert abs(2 * quarter - half) <= 1 and abs(2 * half - whole) <= 1
    assert 900 < whole < end


def test_a_quiet_hour_redraws_the_chart_only_a_few_times():
    assert 1 < len({chart(SAMPLES, now) for now in range(3600, 7200)}) < 20
