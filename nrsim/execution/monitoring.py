"""Detection of methods that always fail, methods that stall, and workers that stop responding."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
lazy from distributed import Client

from nrsim.base.errors import ApiOption, RunError
from nrsim.base.threads import method_monitor
from nrsim.io.atomic import retry_on_permission_error
from nrsim.store.leases import StallReport

# A run stops when all methods, or one method, have failed in each of this many replications. If
# each replication fails with probability 1/2, the chances are 2^-20 and 2^-50.
ALL_METHODS_FAILURE_LIMIT = 20
ONE_METHOD_FAILURE_LIMIT = 50

# A method is stalled once it has run on one sample for this long, or for `STALL_DURATION_FACTOR`
# times its longest previous duration if that is greater.
STALL_TIMEOUT_SECONDS = 30.0
STALL_DURATION_FACTOR = 10
# The run ends when a stalled method reaches this multiple of its timeout.
STALL_ABORT_FACTOR = 120

HEARTBEAT_TIMEOUT_SECONDS = 30.0
HEARTBEAT_POLL_SECONDS = 5.0

# The most common error of each method that produced no estimate in a batch.
type MethodErrors = Mapping[str, str]

# The longest time on one sample in this process, by scenario and method.
_longest_seconds_by_method = Counter[tuple[str, str]]()


class FailureMonitor:
    """Stop a run early if a method has failed in every replication of a scenario.

    Args:
        scenario: The scenario's name.
        methods: The methods to monitor, which are those of one partition group.
        requested_count: The number of replications requested.
        method_count: The number of methods in the whole study.

    Attributes:
        always_failing: The latest error of each method that has produced no estimate so far.
        completed_count: The number of replications recorded.
    """

    def __init__(
        self, scenario: str, methods: Sequence[str], requested_count: int, method_count: int
    ) -> None:
        self.scenario = scenario
        self.method_count = method_count
        self.requested_count = requested_count
        self.always_failing = dict.fromkeys(methods, "")
        self.completed_count = 0

    def record_batch(self, replication_count: int, method_errors: MethodErrors) -> None:
        """Record a batch. `method_errors` is the result of `find_failing_methods` for it."""
        self.completed_count += replication_count
        self.always_failing = {
            name: method_errors[name] for name in self.always_failing if name in method_errors
        }

    def check_failure_limit(self) -> None:
        """Raise RunError if a method has only failed, in enough replications to rule out chance."""
        if not self.always_failing:
            return
        method, error = next(iter(self.always_failing.items()))
        if len(self.always_failing) == self.method_count:
            subject = "every method"
            failure_limit = max(1, min(ALL_METHODS_FAILURE_LIMIT, self.requested_count))
        else:
            subject = f"method {method!r}"
            failure_limit = ONE_METHOD_FAILURE_LIMIT
        if self.completed_count >= failure_limit:
            raise RunError(
                f"{subject} failed in each of the first {self.completed_count:,} replications of "
                f"scenario {self.scenario!r}: {error}\n`nrsim replay` shows a replication in full",
                "remove the method or scenario, or correct it under a new name, ",
                *("or choose others with ", ApiOption("scenarios")),
                *(", or continue regardless with ", ApiOption("keep_going")),
            )


def find_failing_methods(table: pa.Table) -> dict[str, str]:
    """Return the most common error of each method whose rows in `table` are all errors."""
    if table["error"].null_count == table.num_rows:
        return {}
    error_counts: dict[str, Counter[str | None]] = {}
    for method, error in zip(table["method"].to_pylist(), table["error"].to_pylist(), strict=True):
        error_counts.setdefault(method, Counter())[error] += 1
    return {
        method: str(counts.most_common(1)[0][0])
        for method, counts in error_counts.items()
        if None not in counts
    }


@contextmanager
def monitor_stalls(
    report_path: Path,
    batch_description: str,
    scenario: str,
    min_timeout_seconds: float,
    *,
    is_retry: bool,
) -> Iterator[None]:
    """Maintain a `StallReport` for as long as this thread's current method exceeds its timeout.

    Args:
        report_path: Where to write the report. It is removed on exit.
        batch_description: The batch, as messages name it.
        scenario: The batch's scenario.
        min_timeout_seconds: The timeout of a method that has not previously been slow.
        is_retry: Whether the batch has already lost a worker. A report is then written before each
            method starts, so that the driver can name a method that crashes the process.
    """
    current_method = ""
    # Counted in ticks rather than read from a clock, to exclude time that the process is suspended.
    elapsed_seconds = 0
    finished = threading.Event()
    # A dead worker may have left a report, on a cluster that retries tasks by itself.
    report_exists = os.path.lexists(report_path)

    def update_report() -> None:
        nonlocal report_exists
        timeout_seconds = max(
            min_timeout_seconds,
            STALL_DURATION_FACTOR * _longest_seconds_by_method[scenario, current_method],
        )
        with suppress(OSError):
            if is_retry or elapsed_seconds > timeout_seconds:
                report_exists = True
                report = StallReport(
                    batch=batch_description,
                    method=current_method,
                    elapsed_seconds=elapsed_seconds,
                    timeout_seconds=timeout_seconds,
                )
                report_path.write_text(report.model_dump_json(), encoding="utf-8")
            elif report_exists:
                report_exists = False
                report_path.unlink()

    def start_method(method: str) -> None:
        nonlocal current_method, elapsed_seconds
        if elapsed_seconds > _longest_seconds_by_method[scenario, current_method]:
            _longest_seconds_by_method[scenario, current_method] = elapsed_seconds
        current_method = method
        elapsed_seconds = 0
        if is_retry:
            update_report()

    def count_seconds() -> None:
        nonlocal elapsed_seconds
        while not finished.wait(1):
            elapsed_seconds += 1
            update_report()

    timer_thread = threading.Thread(target=count_seconds, daemon=True)
    timer_thread.start()
    method_monitor.listener = start_method
    try:
        yield
    finally:
        method_monitor.listener = None
        finished.set()
        timer_thread.join()
        start_method("")  # records the last method's duration
        if report_exists:
            with suppress(OSError):
                retry_on_permission_error(report_path.unlink)  # the driver may be reading it


class HeartbeatMonitor:
    """Poll the scheduler of `client` for its workers and their last heartbeats.

    Time without a heartbeat is counted in polls, so a suspended driver does not blame its workers.

    Attributes:
        thread_count: The number of worker threads at the last poll.
    """

    def __init__(self, client: Client) -> None:
        self.client = client
        self.thread_count = 0
        # By address: the time of the last heartbeat, and the number of polls since it changed.
        self._heartbeats: dict[str, tuple[float, int]] = {}
        self._next_poll_time = 0.0

    def find_unresponsive_workers(self, timeout_seconds: float) -> dict[str, str]:
        """Return the names, by address, of workers with no heartbeat for `timeout_seconds`.

        The result is empty if no poll is due.
        """
        if time.monotonic() < self._next_poll_time:
            return {}
        poll_seconds = HEARTBEAT_POLL_SECONDS if self.thread_count else 0.5
        self._next_poll_time = time.monotonic() + poll_seconds
        try:
            workers = self.client.scheduler_info(n_workers=-1)["workers"]
        except OSError:
            return {}
        self.thread_count = sum(worker["nthreads"] for worker in workers.values())

        previous_heartbeats = self._heartbeats
        self._heartbeats = {}
        unresponsive = {}
        for address, worker in workers.items():
            previous_time, poll_count = previous_heartbeats.get(address, (0.0, 0))
            poll_count = poll_count + 1 if worker["last_seen"] == previous_time else 0
            self._heartbeats[address] = (worker["last_seen"], poll_count)
            if poll_count * HEARTBEAT_POLL_SECONDS >= timeout_seconds:
                unresponsive[address] = str(worker["name"])
        return unresponsive
