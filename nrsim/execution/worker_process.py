"""Supervision of a dask worker as a subprocess, which is restarted if it dies.

This replaces dask's nanny. The nanny uses multiprocessing, which runs the user's script again in
each worker unless the script has a `__main__` guard.
"""

import asyncio
import json
import os
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from distributed import Security
from distributed.deploy.spec import ProcessInterface

# The environment variables that set the size of numerical libraries' thread pools.
THREAD_VARIABLES = [
    *(f"{name}_NUM_THREADS" for name in ("OMP", "OPENBLAS", "MKL", "NUMBA", "NUMEXPR")),
    "VECLIB_MAXIMUM_THREADS",
]
# The line that a worker prints once it has connected to the scheduler.
CONNECTED_MESSAGE = "nrsim: this worker has connected"
# The consecutive deaths before connecting after which a worker is not restarted. A worker that
# exits with an error status of its own, as after an ImportError, is not retried at all.
MAX_STARTUP_FAILURES = 3
MAX_LOG_CHARACTERS = 1_000_000
# The allowance for the timestamp and logger name on each logged line.
LOG_PREFIX_CHARACTERS = 50


@dataclass
class WorkerGroup:
    """The settings and state that the workers of one machine, or one SLURM job, share.

    Attributes:
        name: The prefix of the workers' names.
        preload_modules: The modules that each worker imports before it connects.
        log_line: Writes one line to the log.
        worker_options: Keyword arguments for `worker.run_worker`.
        startup_error: Why workers cannot start, or "".
        last_exit: How the last worker died, as a suffix in parentheses, or "".
        remaining_log_characters: How much more of the workers' output will be logged.
    """

    name: str
    preload_modules: Sequence[str]
    log_line: Callable[[str], object]
    worker_options: dict[str, Any] = field(default_factory=dict)
    startup_error: str = ""
    last_exit: str = ""
    remaining_log_characters: int = MAX_LOG_CHARACTERS

    def forward_output(self, line: str) -> None:
        """Log a line of a worker's output, unless the group has reached its limit."""
        if self.remaining_log_characters <= 0:
            return
        self.remaining_log_characters -= len(line) + LOG_PREFIX_CHARACTERS
        if self.remaining_log_characters > 0:
            self.log_line(line)
        else:
            self.log_line("Worker output exceeds the log limit; the rest is omitted.")


class WorkerProcess(ProcessInterface):
    """One worker subprocess, in the form that dask's clusters accept as a `worker_class`.

    Args:
        scheduler: The scheduler's address.
        name: The worker's name within its group.
        security: The cluster's TLS settings.
        worker_group: The state shared with the other workers of this machine or job.

    Attributes:
        is_connected: Whether the current subprocess has connected to the scheduler.
        supervisor_thread: Runs and restarts the subprocess; it ends when no restart will follow.
    """

    def __init__(
        self, scheduler: str, name: object, security: Security, worker_group: WorkerGroup, **_: Any
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.name = f"{worker_group.name}-{name}"
        self.worker_group = worker_group
        self.is_connected = False
        self.supervisor_thread = threading.Thread(target=self._supervise_process, daemon=True)
        self._options = worker_group.worker_options | {
            "address": scheduler,
            "name": self.name,
            "keys": security.get_tls_config_for_role("worker"),
        }
        self._process: subprocess.Popen[bytes] | None = None
        self._process_lock = threading.Lock()
        self._is_closing = False

    async def start(self) -> None:
        self.supervisor_thread.start()
        await super().start()  # type: ignore[no-untyped-call]

    async def close(self) -> None:
        # Killing is safe: a worker holds no results, and writes its files atomically.
        self._is_closing = True
        self.kill_process()
        await asyncio.sleep(0)  # lets the other workers be killed before any is waited for
        self.supervisor_thread.join()
        await super().close()  # type: ignore[no-untyped-call]

    def kill_process(self) -> None:
        """Kill the current subprocess. It is restarted unless this object is closing."""
        with self._process_lock:
            if self._process:
                self._process.kill()

    def _supervise_process(self) -> None:
        """Run the subprocess repeatedly, until it retires, is closed or cannot start."""
        group = self.worker_group
        startup_failure_count = 0
        while not group.startup_error:
            last_lines: deque[str] = deque(maxlen=12)
            try:
                exit_status = self._run_process(last_lines)
            except OSError as error:
                group.startup_error = f"cannot start a worker: {error}"
                return
            has_retired = exit_status == 0 and "retire_at" in self._options
            if self._is_closing or has_retired:
                return

            if exit_status < 0:
                outcome = f"was killed by signal {-exit_status}"
            else:
                outcome = f"exited with {exit_status}"
            startup_failure_count = 0 if self.is_connected else startup_failure_count + 1
            self.is_connected = False
            if startup_failure_count >= (1 if exit_status > 0 else MAX_STARTUP_FAILURES):
                group.startup_error = "\n".join([f"a worker {outcome} as it started:", *last_lines])
            else:
                group.last_exit = f" (it {outcome})"
                unlogged_lines = last_lines if group.remaining_log_characters <= 0 else ()
                message = f"{self.name} {outcome}; restarting it"
                group.log_line("\n".join([*unlogged_lines, message]))

    def _run_process(self, last_lines: deque[str]) -> int:
        """Run the subprocess once, append its output to `last_lines`, and return its status."""
        environment = os.environ | dict.fromkeys(THREAD_VARIABLES, "1")
        environment["PYTHONPATH"] = os.pathsep.join(get_module_search_path())
        command = [sys.executable, "-P", "-u", "-m", "nrsim.execution.worker", str(os.getpid())]
        with self._process_lock:
            if self._is_closing:
                return 0
            self._process = process = subprocess.Popen(
                [*command, *self.worker_group.preload_modules],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
            )
        reader_thread = threading.Thread(
            target=self._read_output, args=(process.stdout, last_lines), daemon=True
        )
        reader_thread.start()
        assert process.stdin
        # The options include the TLS key, so they must not appear on a command line.
        with suppress(OSError), process.stdin:
            process.stdin.write(json.dumps(self._options).encode())
        exit_status = process.wait()
        reader_thread.join(timeout=2)
        return exit_status

    def _read_output(self, pipe: IO[bytes], last_lines: deque[str]) -> None:
        """Forward the subprocess's output to the log, and watch for `CONNECTED_MESSAGE`."""
        with pipe:
            while raw_line := pipe.readline(2000):
                line = raw_line.decode(errors="replace").rstrip()
                if line == CONNECTED_MESSAGE:
                    self.is_connected = True
                else:
                    last_lines.append(line)
                    self.worker_group.forward_output(line)


def get_module_search_path() -> list[str]:
    """Return `sys.path` as absolute paths, so that workers can import the user's modules too."""
    return [str(Path(entry).absolute()) for entry in sys.path]
