"""The verdicts from many samples of known populations, against each population's true ranking.

The rule was developed on the seeds below 100, and these tests use others.
"""

import numpy as np
import pandas as pd
import pytest

import nrsim
from tests.validation.verdict_populations import BASELINE, POPULATIONS

pytestmark = [pytest.mark.validate, pytest.mark.usefixtures("skip_reports")]

FIRST_SEED = 1000
SAMPLE_COUNT = 20
TRUTH_REPLICATIONS = 2000
VERDICT_REPLICATIONS = 300
# The reduction in RMSE, in percent, of an MSE that is 5% lower.
RELEVANT_GAIN = 100 * (1 - 0.95**0.5)


def compute_true_gains(population, directory):
    """Return each method's percentage reduction in RMSE, as a geometric mean over outcomes."""
    study = population.build_true_study()
    run = nrsim.run(study, directory, reps=TRUTH_REPLICATIONS, workers=0, progress=False)
    log_rmse = np.log(run.summary().pivot(index="method", columns="outcome", values="rmse"))
    return 100 * (1 - np.exp((log_rmse - log_rmse.loc[BASELINE]).mean(axis=1)))


def iter_verdict_records(name, population, first_seed, directory):
    true_gains = compute_true_gains(population, directory / "truth")
    for seed in range(first_seed, first_seed + SAMPLE_COUNT):
        sample_directory = directory / str(seed)
        sample_directory.mkdir()
        study = population.build_study_from_sample(seed, sample_directory)
        options = {"reps": VERDICT_REPLICATIONS, "workers": 0, "progress": False}
        verdict = nrsim.run(study, sample_directory / "run", **options).verdict()
        true_gain = true_gains.get(verdict.rival, np.nan)
        lower, upper = verdict.gain_interval or (np.nan, np.nan)
        yield {
            "population": name,
            "best_gain": true_gains.drop(BASELINE).max(),
            "switch": verdict.choice == "switch",
            "inconclusive": verdict.choice == "inconclusive",
            "mismatch": verdict.choice == "mismatch",
            "names_worse": verdict.choice == "switch" and true_gain < 0,
            "covers": lower <= true_gain <= upper,
        }


def test_verdict_is_true_of_the_sampled_population(shared, tmp_path):
    records = pd.DataFrame(
        record
        for index, (name, build_population) in enumerate(POPULATIONS.items())
        for record in iter_verdict_records(
            name, build_population(shared), FIRST_SEED + index * SAMPLE_COUNT, tmp_path / str(index)
        )
    )
    by_population = records.groupby("population", sort=False).mean()
    print(by_population.round(2).to_string())
    has_no_better_rival = by_population.best_gain < RELEVANT_GAIN
    has_much_better_rival = by_population.best_gain >= 20
    assert min(has_no_better_rival.sum(), has_much_better_rival.sum()) >= 5
    assert by_population.switch[has_no_better_rival].mean() <= 0.05
    assert by_population.switch[has_no_better_rival].max() <= 0.10
    assert by_population.switch[has_much_better_rival].mean() >= 0.75
    assert by_population.names_worse[has_much_better_rival].mean() <= 0.01
    assert records.covers.mean() >= 0.85
