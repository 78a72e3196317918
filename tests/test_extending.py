"""The architecture page's examples work when each is added to its package as one new module."""

import re
import subprocess
import sys

import pandas as pd
import pytest

from tests.test_manual import ROOT, find_code_blocks

PROGRAM = """
import importlib, runpy
for name in ("weighting", "models", "sampling", "estimation"):
    package = importlib.import_module(f"nrsim.survey.{{name}}")
    package.__path__.append(f"{directory}/nrsim/survey/{{name}}")

example_tests = runpy.run_path("{directory}/tests/survey/weighting/test_shrinkage.py")
example_tests["test_linearized_values_match_numerical_derivatives"]()

from tests.studies import make_study, simulate_estimates
study = make_study(
    {{"m": {{"steps": [{{"kind": "nonresponse", "model": "nearest"}}, {{"kind": "shrink"}}]}}}},
    design={{"kind": "root-pps", "size": "size", "expected_sample": 800}},
    estimands=["mean", "inverse_mean"],
)
simulate_estimates(study, 1).to_parquet("{directory}/rows.parquet")
"""


@pytest.mark.slow
def test_example_step_model_stage_and_statistic_need_one_module_each(tmp_path):
    for _, text in find_code_blocks("docs/architecture.md"):
        path = tmp_path / re.match(r"# (\S+)\n", text)[1]
        path.parent.mkdir(parents=True)
        path.write_text(text)
    subprocess.run([sys.executable, "-c", PROGRAM.format(directory=tmp_path)], cwd=ROOT, check=True)
    mean, inverse = pd.read_parquet(tmp_path / "rows.parquet").itertuples()
    assert abs(mean.estimate - mean.truth) < 4 * mean.standard_error
    assert (inverse.estimate, inverse.truth) == pytest.approx((1 / mean.estimate, 1 / mean.truth))
    assert inverse.standard_error == pytest.approx(mean.standard_error / mean.estimate**2)
