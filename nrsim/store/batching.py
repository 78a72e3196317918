"""Batch boundaries, which are a fixed function of the replication index."""

import math
from collections.abc import Iterator
from typing import Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

# The target minimum duration of a batch. A task and its file cost a few milliseconds.
MIN_BATCH_SECONDS = 1.0
# The target maximum duration of a batch, which is the work that a killed job loses on each core.
MAX_BATCH_SECONDS = 60.0
# If a worker must rebuild a scenario before a batch, the batch lasts this many times as long.
MIN_BATCH_TO_REBUILD_RATIO = 10
# Bounds the memory of workers and readers.
MAX_BATCH_ROWS = 250_000


class BatchSchedule(BaseModel, validate_by_name=True, serialize_by_alias=True):
    """The size of each batch, as a function of the index r of its first replication.

    Sizes double from `initial_size` to `base_size`, then grow as sqrt(`growth` * r) / 4, up to
    `max_size`. A small study thus has enough batches to share among workers. A large one has few
    files, and tasks long enough for one scheduler to supply a thousand workers.

    The aliases are the keys in run.json.
    """

    initial_size: PositiveInt = Field(alias="first")
    base_size: PositiveInt = Field(alias="least")
    growth: NonNegativeInt
    max_size: PositiveInt = Field(alias="most")

    @classmethod
    def from_fixed_size(cls, size: int) -> Self:
        """Return the schedule in which every batch has `size` replications."""
        return cls(initial_size=size, base_size=size, growth=0, max_size=size)

    @classmethod
    def from_cost(
        cls,
        replication_seconds: float,
        scenario_count: int,
        row_count: int,
        rebuild_seconds: float = 0.0,
    ) -> Self:
        """Return a schedule that suits the cost of a scenario.

        Args:
            replication_seconds: The approximate duration of one replication.
            scenario_count: The number of scenarios in the study.
            row_count: The number of estimates in one replication.
            rebuild_seconds: The time that a worker may need to build the scenario before a batch.
        """
        replication_seconds = max(replication_seconds, 1e-5)
        max_size = max(
            1, min(int(MAX_BATCH_SECONDS / replication_seconds), MAX_BATCH_ROWS // row_count)
        )
        base_size = min(max_size, math.ceil(MIN_BATCH_SECONDS / replication_seconds))
        amortized_size = math.ceil(
            MIN_BATCH_TO_REBUILD_RATIO * rebuild_seconds / replication_seconds
        )
        initial_size = max(math.ceil(base_size / 8), min(max_size, amortized_size))
        # With growth = scenario_count, n replications over all scenarios form 8 sqrt(n) batches.
        # Replications faster than 25 ms get larger batches, which last as long as at 25 ms.
        growth = math.ceil(scenario_count * max(1.0, 0.025 / replication_seconds))
        return cls(
            initial_size=initial_size,
            base_size=max(initial_size, base_size),
            growth=growth,
            max_size=max_size,
        )

    def get_batch_size(self, start: int) -> int:
        """Return the size of the batch whose first replication has index `start`."""
        doubled_size = max(self.initial_size, start)
        square_root_size = max(self.base_size, math.isqrt(self.growth * start) // 4 + 1)
        return min(doubled_size, square_root_size, self.max_size)

    def count_batches(self, replication_count: int) -> int:
        """Return the length of `iter_batches`, without iterating over batches of `max_size`."""
        start = batch_count = 0
        while start < replication_count and (size := self.get_batch_size(start)) < self.max_size:
            start += size
            batch_count += 1
        return batch_count + len(range(start, replication_count, self.max_size))

    def iter_batches(self, replication_count: int) -> Iterator[range]:
        """Yield the batches that cover `replication_count` replications, truncating the last."""
        start = 0
        while start < replication_count:
            stop = min(start + self.get_batch_size(start), replication_count)
            yield range(start, stop)
            start = stop
