"""Tests the choice between all threads and one, on made-up times."""

from rowsparse.backends.cpu.sharing import Sharing, Timing


def test_the_faster_way_is_taken_and_a_change_is_followed():
    sharing, timings = Sharing(), [Timing(), Timing()]
    for seconds in ((1e-4, 3e-4), (4e-4, 3e-4), (1e-4, 8e-4)):  # on all threads, and on one
        total = 0.0
        for k in range(20_000):
            work = 200_000 * (1 + k % 3)
            taken = seconds[sharing.runs_alone(work)] * (1 + k % 3) / 2
            sharing.note(timings[k % 2], work, taken)
            total += taken
        assert total < 1.1 * 20_000 * min(seconds)


def test_long_work_always_has_all_threads():
    sharing, timing = Sharing(), Timing()
    for _ in range(100):
        assert not sharing.runs_alone(1 << 30)
        sharing.note(timing, 1 << 30, 1.0)
