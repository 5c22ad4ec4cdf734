"""Tests the hash map of dynamic tables against a dict."""

import numpy as np
import pytest

from rowsparse.backends.interrupts import complete_in_turn
from rowsparse.kernels.admission import first_rows, ranks_of
from rowsparse.kernels.key_map import KeyMap, number_distinct, record_uses


@pytest.mark.parametrize("spread", [1, 2**44, 0x9E3779B97F4A7C1])
def test_against_a_dict(spread, rng):
    ours, expected, nothing = KeyMap(), {}, np.zeros(0, np.int64)
    for size in rng.integers(60_000, size=12):  # enough keys for some to share a tag
        keys = np.unique(rng.integers(-150_000, 150_000, size)) * spread
        rows = ours.find(keys)
        assert rows.tolist() == [expected.get(key, 0) for key in keys.tolist()]
        new = keys[rows == 0]
        given, _, steps = ours.prepare_change(nothing, new, np.zeros_like(new))
        complete_in_turn([step for step in steps for _ in ("once", "again")])
        rows[rows == 0] = given
        expected.update(zip(new.tolist(), given.tolist(), strict=True))
        record_uses([ours.header], None, rows)
        assert ours.nbytes < 48 * len(expected)
        used = np.setdiff1d(list(expected.values()), rows[::2])
        oldest = ours.least_recent(3000, rows[::2])
        assert oldest.tolist() == used[np.argsort(ours.times[used])[:3000]].tolist()
        for key in ours.keys[oldest].tolist():
            del expected[key]
        steps = ours.prepare_change(oldest, nothing, nothing)[2]
        complete_in_turn([step for step in steps for _ in ("once", "again")])
    assert len(set(expected.values())) == ours.count


def test_first_rows_are_independent_standard_normals():
    keys = np.arange(-10_000, 10_000)
    rows = first_rows(keys, 0, 5)
    both = np.hstack([rows[1:], rows[:-1], first_rows(keys, 1, 5)[1:]])
    assert abs(np.cov(both.T) - np.eye(15)).max() < 0.04 and abs(rows.mean()) < 0.01
    assert (rows**4).mean() == pytest.approx(3, abs=0.1)
    assert (first_rows(keys[777:778], 0, 5) == rows[777]).all()


def test_the_least_frequent_rows_over_a_long_run(rng):
    ours = KeyMap()
    ours.count_uses()
    for _ in range(400):
        keys = np.unique((rng.random(40) ** 3 * 3000).astype(np.int64))
        rows, evicted = ours.find(keys), np.zeros(0, np.int64)
        new = keys[rows == 0]
        if (surplus := ours.count + len(new) - 500) > 0:
            evicted, free = ours.least_frequent(surplus, rows), np.flatnonzero(ours.times >= 0)
            free = np.setdiff1d(free, rows)
            assert set(evicted) == set(
                free[np.lexsort((ours.times[free], ours.uses[free]))][:surplus]
            )
        rows[rows == 0], _, steps = ours.prepare_change(evicted, new, np.zeros_like(new))
        complete_in_turn(steps)
        record_uses([ours.header], None, rows, rng.integers(1, 3, len(rows)))
    assert ours.count == 500


def test_distinct_keys_are_numbered_by_their_last_positions(rng):
    keys, owners = rng.integers(-20, 20, 300) << 40, rng.integers(3, size=300)
    lasts, numbers = number_distinct(keys, owners)
    pairs = list(zip(keys, owners, strict=True))
    expected = {pair: k for k, pair in enumerate(pairs)}
    assert lasts.tolist() == sorted(expected.values())
    assert lasts[numbers].tolist() == [expected[pair] for pair in pairs]


@pytest.mark.parametrize("step", [1, 6, 2**44])
def test_keys_are_spread_evenly_over_ranks(step):
    assert abs(np.bincount(ranks_of(np.arange(30_000) * step, 3)) - 10_000).max() < 300
