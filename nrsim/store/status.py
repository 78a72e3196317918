"""The progress of a run, as `nrsim status` reports it."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
lazy import pyarrow.compute as pc

from nrsim.store.leases import DriverRecord, StallReport, find_active_leases, find_stalled_batches
from nrsim.store.partition import intersect_ranges
from nrsim.store.run_directory import RunDirectory


@dataclass(frozen=True)
class ScenarioStatus:
    """The progress of one scenario.

    Attributes:
        done: The number of replications that every active method has stored.
        requested: The number of replications requested.
        missing: The number of requested replications that are not done.
        failed: The number of rows with an error instead of an estimate.
        first_error: The method, replication and error of the first such row.
    """

    name: str
    done: int
    requested: int
    missing: int
    failed: int
    first_error: str | None


@dataclass(frozen=True)
class RunStatus:
    """The progress of a run.

    Attributes:
        population: The population's label.
        damaged: The paths of partitions that cannot be read.
        drivers: The drivers that are alive.
        overdue: The reports of those drivers' stalled batches.
    """

    path: Path
    title: str
    population: str
    scenarios: list[ScenarioStatus]
    damaged: list[Path]
    drivers: list[DriverRecord]
    overdue: list[StallReport]

    @property
    def running(self) -> bool:
        """Whether any driver is alive."""
        return bool(self.drivers)

    @property
    def finished(self) -> bool:
        """Whether some replications are done, and none that were requested are missing."""
        has_results = any(scenario.done for scenario in self.scenarios)
        return has_results and not any(scenario.missing for scenario in self.scenarios)


def read_run_status(path: str | Path) -> RunStatus:
    """Return the status of the run at `path`. This writes nothing, and works from any host."""
    run_directory = RunDirectory.open(path)
    # Read the leases first, or a run that finishes during this call would appear abandoned.
    leases = find_active_leases(run_directory.path)
    stall_reports = [report for lease in leases for report in find_stalled_batches(lease)]
    scenarios = [
        _read_scenario_status(run_directory, name) for name in run_directory.scenario_names
    ]
    return RunStatus(
        path=run_directory.path,
        title=run_directory.manifest.title,
        population=run_directory.manifest.population,
        scenarios=scenarios,
        damaged=run_directory.get_damaged_paths(),
        drivers=list(leases.values()),
        overdue=stall_reports,
    )


def _read_scenario_status(run_directory: RunDirectory, scenario: str) -> ScenarioStatus:
    """Count replications and failures from partition footers, reading rows only where needed."""
    range_streams = []
    failure_count = 0
    first_error = None
    for group, active_methods in run_directory.manifest.get_active_groups(scenario):
        footers = list(run_directory.iter_intact_partitions(group, []))
        ranges = [footer.rows.get_common_replications(active_methods) for _, footer in footers]
        range_streams.append((replications, None) for replications in ranges)
        has_hidden_methods = len(active_methods) < len(group.methods)
        for partition, footer in footers:
            if first_error and not has_hidden_methods:
                failure_count += footer.failure_count
            elif footer.failure_count and (
                contents := partition.read_contents(["method", "replicate", "error"])
            ):
                failures = contents.rows.table.drop_null()
                failures = failures.filter(pc.is_in(failures["method"], pa.array(active_methods)))
                failure_count += failures.num_rows
                if failures.num_rows and not first_error:
                    [row] = failures.slice(0, 1).to_pylist()
                    first_error = f"{row['method']}, replication {row['replicate']}: {row['error']}"

    stored_ranges = [replications for replications, _ in intersect_ranges(range_streams)]
    requested_count = run_directory.manifest.requested.get(scenario, 0)
    stored_requested_count = sum(
        len(range(replications.start, min(replications.stop, requested_count)))
        for replications in stored_ranges
    )
    return ScenarioStatus(
        name=scenario,
        done=sum(map(len, stored_ranges)),
        requested=requested_count,
        missing=requested_count - stored_requested_count,
        failed=failure_count,
        first_error=first_error,
    )
