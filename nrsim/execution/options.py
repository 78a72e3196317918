"""The inputs of a run's execution: what to compute, and where. This module does not import dask."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

lazy import pyarrow as pa
lazy from distributed import Client

from nrsim.base.errors import ApiOption, InputError, require_count

MAX_WORKERS = 100_000

# The alias is evaluated lazily. A dataclass field annotated with `Client` would import dask.
type DaskClient = Client


class Workload(Protocol):
    """The computation that workers run. It is pickled once, and its arrays arrive read-only."""

    def run_batch(self, scenario: str, replications: range, methods: Sequence[str], /) -> pa.Table:
        """Return the estimates of `methods` in `replications` of `scenario`.

        Rows are ordered by replication, method and estimand. The result depends only on the
        arguments, and a method's failure is a row with a non-null `error`, not an exception.
        """


@dataclass(frozen=True)
class ExecutionOptions:
    """Where and how a run's batches are computed. The default is one local process per core.

    Attributes:
        workers: The number of local worker processes or, with `cluster`, the maximum number to
            request. 0 computes in the calling process, without dask.
        cluster: The path of a SLURM profile.
        scheduler: The address of an existing dask scheduler.
        client: A client of an existing dask cluster.
        progress: Whether to report progress on standard error.
        keep_going: Whether to continue when a method always fails or stalls.
    """

    workers: int | None = None
    cluster: Path | None = None
    scheduler: str | None = None
    client: DaskClient | None = None
    progress: bool = True
    keep_going: bool = False

    def __post_init__(self) -> None:
        backend_options = [
            ApiOption(name)
            for name in ("cluster", "scheduler", "client")
            if getattr(self, name) is not None
        ]
        if len(backend_options) > 1:
            raise InputError(
                "selects where to run",
                *("it cannot be combined with ", backend_options[1]),
                key=backend_options[0],
            )
        if self.workers is None:
            return
        require_count("workers", self.workers, MAX_WORKERS, minimum=0)
        if backend_options and self.workers == 0:
            raise InputError(
                "0 computes in the calling process",
                *("it cannot be combined with ", backend_options[0]),
                key=ApiOption("workers"),
            )
        if backend_options and self.cluster is None:
            raise InputError(
                "cannot resize an existing cluster",
                *("omit it when using ", backend_options[0]),
                key=ApiOption("workers"),
            )


class RunInterrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run, and every process and job that it started has stopped."""
