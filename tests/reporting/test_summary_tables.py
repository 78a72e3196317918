"""Number formatting, markers and titles in the summary's tables."""

import re

import numpy as np
import pytest

from nrsim.reporting.summary_tables import format_cells
from tests.results.synthetic_runs import WARNINGS_AS_ERRORS, make_run, normalize_whitespace

pytestmark = WARNINGS_AS_ERRORS

BOOTSTRAP_SHORTHAND = {"bootstrap": 9}  # as format 1 stores it
BOOTSTRAP = {"replicates": {"kind": "bootstrap"}}
JACKKNIFE = {"replicates": {"kind": "jackknife"}}
BRR = {"replicates": {"kind": "brr"}}


@pytest.mark.parametrize(
    ("value", "mcse", "decimals", "expected"),
    [
        (-0.001, 0.12, 2, ("0.00", "(0.12)")),
        (1.23456, 0.004, 2, ("1.235", "(0.004)")),
        (1234567.8, 5432.1, None, ("1,234,568", "(5,432)")),
        (0.060702, 0.00005, None, ("0.06070", "(0.00005)")),
        (2.5e-12, 1e-13, None, ("2.5e-12", "(1e-13)")),
        (np.nan, np.nan, 2, ("n/a", "")),
    ],
)
def test_format_cells_matches_precision_to_mcse(value, mcse, decimals, expected):
    assert format_cells(np.array([value]), np.array([mcse]), decimals) == [expected]


@pytest.mark.parametrize("format", ["table", "markdown", "latex"])
def test_tables_mark_unreliable_method(unreliable_run, format):
    text = unreliable_run.table(format, brief=True)
    assert re.findall(r"†([\d.]+)", text) == ["2.50", "2.74"]
    assert "† Failed too often" in normalize_whitespace(text)


@pytest.mark.parametrize(
    ("methods", "expected"),
    [
        ((BOOTSTRAP, {}), "bootstrap"),
        ((BOOTSTRAP_SHORTHAND, {"bootstrap": 0}), "bootstrap"),
        ((JACKKNIFE, JACKKNIFE), "jackknife"),
        (({}, BRR), "BRR"),
        ((JACKKNIFE, BRR), "replicate"),
        ((JACKKNIFE, BOOTSTRAP), "replicate"),
    ],
)
def test_replicate_interval_table_is_titled_by_kind(tmp_path, methods, expected):
    columns = {
        "replicate_standard_error": [[1.0 if any(m.values()) else np.nan for m in methods]],
        "replicate_degrees_of_freedom": 50,
    }
    study = {"methods": dict(zip("ab", methods, strict=True))}
    run = make_run(tmp_path, [[9.0, 9.5], [12.0, 11.0]], columns=columns, study=study)
    assert re.findall(r"95% (\w+) intervals", run.table()) == [expected]
    assert run.summary().filter(like="bootstrap_").empty
    assert "as known" not in run.table()
