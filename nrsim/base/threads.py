"""Thread state during replications: the BLAS thread limit, and the method that is running."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

lazy from threadpoolctl import ThreadpoolController


class _MethodMonitor(threading.local):
    """A per-thread hook that lets the execution layer name a method that hangs or crashes.

    Attributes:
        listener: A callback that receives the name of each method as this thread starts it.
    """

    listener: Callable[[str], None] | None = None


method_monitor = _MethodMonitor()

# The thread limit applies to the whole process, so its users are reference-counted.
_limit_lock = threading.Lock()
_active_limit = ExitStack()
_limit_user_count = 0


def notify_method_started(method_name: str) -> None:
    """Pass `method_name` to the calling thread's listener, if it has one."""
    if method_monitor.listener:
        method_monitor.listener(method_name)


@contextmanager
def limit_to_single_thread() -> Iterator[None]:
    """Limit BLAS and OpenMP to one thread inside the context.

    More threads would change the order of summation, and hence the last bits of the results.
    Contexts may overlap, as on a worker with several threads: the last to exit removes the limit.
    """
    global _limit_user_count
    with _limit_lock:
        if not _limit_user_count:
            _active_limit.enter_context(_get_threadpool_controller().limit(limits=1))
        _limit_user_count += 1
    try:
        yield
    finally:
        with _limit_lock:
            _limit_user_count -= 1
            if not _limit_user_count:
                _active_limit.close()


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    """Return a shared controller, since creating one scans every loaded library."""
    return ThreadpoolController()
