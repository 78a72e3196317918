"""Validation of the options that select a backend."""

import pytest

from nrsim.base.errors import InputError
from nrsim.execution.options import ExecutionOptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": -1}, "workers.*from 0"),
        ({"cluster": "a", "scheduler": "b"}, "cluster.*cannot be combined with .*scheduler"),
        ({"workers": 2, "scheduler": "b"}, "workers.*cannot resize"),
        ({"workers": 0, "cluster": "a"}, "workers.*calling process.*cluster"),
        ({"workers": 0, "scheduler": "b"}, "workers.*calling process.*scheduler"),
        ({"workers": 0, "client": object()}, "workers.*calling process.*client"),
    ],
)
def test_execution_options_rejects_invalid_combination(options, message):
    with pytest.raises(InputError, match=f"(?s){message}"):
        ExecutionOptions(**options)
