"""The interface of execution backends, and the backend that computes in the calling process.

This module does not import dask.
"""

import importlib
import logging
import traceback
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from threadpoolctl import threadpool_limits

from nrsim.base.errors import NrsimError, RunError
from nrsim.base.text import escape_unprintable
from nrsim.execution import monitoring
from nrsim.execution.options import Workload
from nrsim.execution.plan import WorkPlan
from nrsim.execution.progress import ProgressMeter
from nrsim.execution.task import Batch, compute_batch, format_batch_error
from nrsim.store.leases import get_stall_report_path
from nrsim.store.run_directory import RunDirectory

logger = logging.getLogger(__name__)


class Backend(ABC):
    """The interface through which a session computes batches of replications.

    Attributes:
        expects_more_work: Whether more batches may follow the current plan, as with `until_mcse`.
            A backend then keeps the resources that it has already requested.
    """

    expects_more_work = False

    @property
    def lease_dashboard_url(self) -> str | None:
        """The dashboard URL to record in the driver's lease, where `nrsim status` reads it."""
        return None

    @abstractmethod
    def load_workload(
        self, workload: Workload, run_directory: RunDirectory, resources: ExitStack
    ) -> None:
        """Make `workload` available to the processes that compute batches for `run_directory`.

        Temporary files are registered with `resources`, which is closed after the backend.
        """

    def describe_dashboard(self) -> Iterator[str]:
        """Yield the lines that tell the user how to open the dashboard, if there is one."""
        yield from ()

    @abstractmethod
    def run_batches(self, plan: WorkPlan, meter: ProgressMeter, *, keep_going: bool) -> None:
        """Compute and store every batch in `plan`, reporting progress to `meter`.

        Raises:
            RunError: If a batch cannot be computed or, unless `keep_going` is true, a method
                fails in every replication.
        """

    def close(self) -> None:  # noqa: B027
        """Stop every process and job that this backend started."""


class InProcessBackend(Backend):
    """Compute batches one at a time in the calling thread, for `workers=0`.

    A stalled method is reported to `nrsim status`, but no other process exists to abort it, and a
    crash in native code ends the caller.
    """

    _workload: Workload

    def __init__(self, preload_modules: Sequence[str] = ()) -> None:
        self._preload_modules = preload_modules

    def load_workload(
        self, workload: Workload, run_directory: RunDirectory, resources: ExitStack
    ) -> None:
        self._workload = workload
        # A library's thread pool can be limited only after the library has been loaded.
        for module_name in self._preload_modules:
            importlib.import_module(module_name)

    def run_batches(self, plan: WorkPlan, meter: ProgressMeter, *, keep_going: bool) -> None:
        # Worker processes are single-threaded. More threads would change the order of summation.
        with threadpool_limits(limits=1):
            for batch in plan.iter_batches():
                plan.run_directory.check_lease()
                meter.refresh_display("in process")
                method_errors = self._run_batch(batch, plan.run_directory)
                meter.record_replications(batch.scenario, plan.compute_progress(batch))
                plan.record_batch(batch, method_errors, keep_going=keep_going)

    def _run_batch(self, batch: Batch, run_directory: RunDirectory) -> monitoring.MethodErrors:
        """Compute and store `batch`, and return the methods that failed throughout it."""
        report_path = get_stall_report_path(run_directory.leased_path.parent, "in-process")
        timeout_seconds = monitoring.STALL_TIMEOUT_SECONDS
        try:
            with monitoring.monitor_stalls(
                report_path, str(batch), batch.scenario, timeout_seconds, is_retry=False
            ):
                return monitoring.find_failing_methods(compute_batch(batch, self._workload))
        except NrsimError:
            raise
        except (Exception, SystemExit) as error:
            logger.error("%s", escape_unprintable(traceback.format_exc()))
            raise RunError(
                f"{format_batch_error(batch, error)}\n"
                f"The traceback is in {run_directory.log_directory}."
            ) from error
