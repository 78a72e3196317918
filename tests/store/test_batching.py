"""Properties of batch schedules."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrsim.store.batching import MAX_BATCH_ROWS, MAX_BATCH_SECONDS, BatchSchedule


@settings(derandomize=True, deadline=None)
@given(
    seconds=st.floats(0, 1000),
    scenario_count=st.integers(1, 100),
    row_count=st.integers(1, 10**6),
    replication_count=st.integers(1, 3000),
    added_count=st.integers(0, 99),
)
def test_batches_partition_replications_and_keep_boundaries_when_extended(
    seconds, scenario_count, row_count, replication_count, added_count
):
    schedule = BatchSchedule.from_cost(seconds, scenario_count, row_count)
    batches = list(schedule.iter_batches(replication_count))
    assert [index for batch in batches for index in batch] == list(range(replication_count))
    assert schedule.count_batches(replication_count) == len(batches)
    extended = list(schedule.iter_batches(replication_count + added_count))
    assert extended[: len(batches) - 1] == batches[:-1]
    assert extended[len(batches) - 1].start == batches[-1].start
    for batch in batches:
        assert len(batch) == 1 or len(batch) * seconds <= MAX_BATCH_SECONDS
        assert len(batch) == 1 or len(batch) * row_count <= MAX_BATCH_ROWS


@pytest.mark.parametrize("seconds", [0.0002, 0.005, 0.025, 0.3])
@pytest.mark.parametrize("scenario_count", [1, 3, 30])
def test_million_replications_need_at_most_ten_thousand_files(seconds, scenario_count):
    schedule = BatchSchedule.from_cost(seconds, scenario_count, 5)
    batches = list(schedule.iter_batches(1_000_000 // scenario_count))
    assert len(batches) * scenario_count <= 10_000
    assert all(len(earlier) <= len(later) for earlier, later in pairwise(batches[:-1]))


def test_from_fixed_size_gives_equal_batches():
    batches = BatchSchedule.from_fixed_size(100).iter_batches(250)
    assert [len(batch) for batch in batches] == [100, 100, 50]


@pytest.mark.parametrize("seconds", [0.0002, 0.025, 0.3])
def test_batch_lasts_at_least_ten_times_rebuild_time(seconds):
    schedule = BatchSchedule.from_cost(seconds, 500, 5, rebuild_seconds=0.4)
    *full_batches, _ = schedule.iter_batches(10**6)
    assert min(map(len, full_batches)) * seconds >= 4
