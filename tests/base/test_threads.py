"""The BLAS thread limit."""

import numpy  # noqa: F401  (loads the BLAS library)
from threadpoolctl import threadpool_info, threadpool_limits

from nrsim.base.threads import limit_to_single_thread


def test_limit_to_single_thread_lasts_until_last_overlapping_context_exits():
    def count_blas_threads():
        return next(
            pool["num_threads"] for pool in threadpool_info() if "numpy" in pool["filepath"]
        )

    with threadpool_limits(2):
        first, second = limit_to_single_thread(), limit_to_single_thread()
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
            assert count_blas_threads() == 1
        assert count_blas_threads() == 2
