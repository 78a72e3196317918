"""The work plan: the batches that are requested and that the run directory does not yet hold."""

import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

from nrsim.base.errors import format_list
from nrsim.base.progress import ProgressCounter
from nrsim.base.text import format_count
from nrsim.execution.monitoring import FailureMonitor, MethodErrors, find_failing_methods
from nrsim.execution.task import Batch
from nrsim.store.manifest import PartitionGroup
from nrsim.store.run_directory import RunDirectory


@dataclass
class _GroupState:
    """What is stored for one partition group.

    Attributes:
        active_methods: The group's methods that the study has. Hidden ones are not computed.
        batch_starts: The first replication index of each existing file.
        stored_counts: The replications that all active methods have, by the start of each intact
            partition.
    """

    group: PartitionGroup
    active_methods: list[str]
    batch_starts: set[int]
    failure_monitor: FailureMonitor
    stored_counts: dict[int, int] = field(default_factory=dict)


class WorkPlan:
    """The batches that remain to be computed in a run directory.

    Creating a plan deletes damaged partitions, which would stop pandas from reading estimates/.

    Args:
        run_directory: The run.
        requested_counts: The total number of replications to reach, by scenario.
        verified_paths: Partitions whose page checksums have been verified, of which only the
            footers are read. The plan adds those that it verifies.
        group_by_scenario: Whether to schedule each scenario's batches together, for workers that
            must rebuild a scenario when they switch to it.
        progress: Whether to print progress if checking the stored partitions is slow.

    Attributes:
        completed_counts: The replications already stored, by scenario. A count is fractional if
            only some of the scenario's partition groups have a replication.
        remaining_batch_count: The length of `iter_batches`.
        damaged_paths: The partitions that were unreadable, and have been deleted.
        missing_paths: The partitions that an earlier run completed, and that no longer exist.
    """

    def __init__(
        self,
        run_directory: RunDirectory,
        requested_counts: Mapping[str, int],
        verified_paths: set[Path],
        *,
        group_by_scenario: bool = False,
        progress: bool = False,
    ) -> None:
        self.run_directory = run_directory
        self.requested_counts = requested_counts
        self.group_by_scenario = group_by_scenario
        self.completed_counts: dict[str, Fraction] = {}
        self.remaining_batch_count = 0
        self.damaged_paths: list[Path] = []
        self.missing_paths: list[Path] = []
        # The number of partition groups with work to do, or 1 if there are none, by scenario.
        self._unfinished_group_counts: dict[str, int] = {}

        states_by_scenario = {name: self._list_groups(name) for name in requested_counts}
        # Keyed by the directory of the group's partitions.
        self._group_states = {
            state.group.get_directory(run_directory.leased_path): state
            for states in states_by_scenario.values()
            for state in states
        }
        file_count = sum(len(state.batch_starts) for state in self._group_states.values())
        counter = ProgressCounter("stored batches checked", file_count, enabled=progress)
        for scenario, states in states_by_scenario.items():
            missing_counts = []
            for state in states:
                self._scan_partitions(state, verified_paths, counter)
                self.missing_paths += self._find_deleted_partitions(state)
                replication_count, batch_count = self._count_remaining_work(state)
                missing_counts.append(replication_count)
                self.remaining_batch_count += batch_count
            group_count = max(1, sum(count > 0 for count in missing_counts))
            self._unfinished_group_counts[scenario] = group_count
            mean_missing_count = Fraction(sum(missing_counts), group_count)
            self.completed_counts[scenario] = requested_counts[scenario] - mean_missing_count

    def iter_batches(self) -> Iterator[Batch]:
        """Yield the remaining batches, interleaved so that a partial run covers every scenario."""
        streams = map(self._iter_group_batches, self._group_states.values())
        return heapq.merge(*streams, key=self._compute_sort_key)

    def compute_progress(self, batch: Batch) -> Fraction:
        """Return the replications that `batch` adds, divided among the unfinished groups."""
        new_count = batch.replication_count - batch.stored_count
        return Fraction(new_count, self._unfinished_group_counts[batch.scenario])

    def record_batch(self, batch: Batch, method_errors: MethodErrors, *, keep_going: bool) -> None:
        """Record a finished batch's failures and, unless `keep_going`, check the failure limit."""
        monitor = self._group_states[batch.partition.directory].failure_monitor
        monitor.record_batch(batch.replication_count - batch.stored_count, method_errors)
        if not keep_going:
            monitor.check_failure_limit()

    def check_failure_limits(self) -> None:
        """Raise RunError if the recorded replications show that a method always fails."""
        for state in self._group_states.values():
            state.failure_monitor.check_failure_limit()

    def describe_lost_partitions(self) -> Iterator[str]:
        """Yield a message for the damaged partitions and one for the missing, if there are any."""
        run_path = self.run_directory.leased_path
        for kind, paths in {"damaged": self.damaged_paths, "missing": self.missing_paths}.items():
            if paths:
                names = format_list((path.relative_to(run_path) for path in paths), 3)
                yield f"Recomputing {format_count(len(paths), f'{kind} partition')}: {names}"

    def _list_groups(self, scenario: str) -> list[_GroupState]:
        """List the files of each active partition group of `scenario`, without reading them."""
        manifest = self.run_directory.manifest
        requested_count = self.requested_counts[scenario]
        return [
            _GroupState(
                group,
                active_methods,
                group.list_batch_starts(self.run_directory.leased_path),
                FailureMonitor(scenario, active_methods, requested_count, len(manifest.methods)),
            )
            for group, active_methods in manifest.get_active_groups(scenario)
        ]

    def _scan_partitions(
        self, state: _GroupState, verified_paths: set[Path], counter: ProgressCounter
    ) -> None:
        """Record the group's stored replications and failures, and delete damaged partitions."""
        run_path = self.run_directory.leased_path
        for partition in state.group.iter_partitions(run_path, state.batch_starts):
            counter.record_item()
            contents = partition.read_contents([] if partition.path in verified_paths else None)
            if contents is None:
                partition.path.unlink(missing_ok=True)
                self.damaged_paths.append(partition.path)
                continue
            verified_paths.add(partition.path)
            stored_count = len(contents.rows.get_common_replications(state.active_methods))
            state.stored_counts[partition.replications.start] = stored_count
            if not stored_count:
                continue
            method_errors = {}
            needs_rows = contents.failure_count and state.failure_monitor.always_failing
            if needs_rows and (full_contents := partition.read_contents()):
                method_errors = find_failing_methods(full_contents.rows.table)
            state.failure_monitor.record_batch(stored_count, method_errors)

    def _count_remaining_work(self, state: _GroupState) -> tuple[int, int]:
        """Return the numbers of replications and of batches that the group lacks.

        The time taken depends on the number of stored batches, not on the number requested.
        """
        schedule = state.group.batching
        requested_count = self.requested_counts[state.group.scenario]
        replication_count = requested_count
        batch_count = schedule.count_batches(requested_count)
        for start, stored_count in state.stored_counts.items():
            expected_count = min(schedule.get_batch_size(start), requested_count - start)
            if expected_count > 0:
                replication_count -= min(stored_count, expected_count)
                if stored_count >= expected_count:
                    batch_count -= 1
        return replication_count, batch_count

    def _find_deleted_partitions(self, state: _GroupState) -> list[Path]:
        """Return the requested partitions that the manifest records as completed, but are gone."""
        group = state.group
        method_counts = self.run_directory.manifest.completed.get(group.scenario, {})
        completed_count = max(method_counts.get(name, 0) for name in state.active_methods)
        expected_count = min(completed_count, self.requested_counts[group.scenario])
        return [
            group.get_partition(self.run_directory.leased_path, batch.start).path
            for batch in group.batching.iter_batches(expected_count)
            if batch.start not in state.batch_starts
        ]

    def _iter_group_batches(self, state: _GroupState) -> Iterator[Batch]:
        """Yield the group's incomplete batches in replication order."""
        group = state.group
        for replications in group.batching.iter_batches(self.requested_counts[group.scenario]):
            stored_count = state.stored_counts.get(replications.start, 0)
            if stored_count < len(replications):
                partition = group.get_partition(self.run_directory.leased_path, replications.start)
                yield Batch(
                    group.scenario, state.active_methods, partition, len(replications), stored_count
                )

    def _compute_sort_key(self, batch: Batch) -> float:
        """Return the fraction of its scenario that precedes `batch`.

        With `group_by_scenario`, return instead the index of its pass over the scenarios. Each pass
        takes every scenario eight times as far as the previous pass.
        """
        if not self.group_by_scenario:
            return batch.replications.start / self.requested_counts[batch.scenario]
        initial_size = self._group_states[batch.partition.directory].group.batching.initial_size
        return math.ceil((batch.replications.start // initial_size).bit_length() / 3)
