"""The gain interval and the verdict, for synthetic runs with a real sample of known error."""

import numpy as np
import pytest

from nrsim.reporting.run import Run
from nrsim.results.sample_error import compute_gain_interval, estimate_method_errors
from nrsim.results.verdict import choose_method
from nrsim.store.sample_evidence import BiasRecord, SampleEvidence
from tests.results.synthetic_runs import (
    create_directory,
    make_scenario,
    read_summary,
    store_estimates,
)

METHODS = ["current", "rival"]


def make_evidence(biases, errors, contrast_error, degrees_of_freedom=1000):
    records = {
        name: BiasRecord(values=[bias], standard_errors=[error], contrast_errors=[contrast])
        for name, bias, error, contrast in zip(
            METHODS, biases, errors, (0, contrast_error), strict=True
        )
    }
    return SampleEvidence(
        sample_size=100,
        degrees_of_freedom=degrees_of_freedom,
        baseline="current",
        biases=records,
        anchors={"S": "S"},
    )


def make_evidence_run(path, evidence, simulated_biases=(0, 0), replication_count=5000):
    """Return a run whose methods have variance 1, and a difference with SD 0.42."""
    rng = np.random.default_rng(0)
    errors = 0.91**0.5 * rng.normal(size=(replication_count, 1))
    errors = errors + 0.3 * rng.normal(size=(replication_count, 2))
    errors = (errors - errors.mean(axis=0)) / errors.std(axis=0)
    study = {"population": {"from_sample": "logistic"}, "methods": {name: {} for name in METHODS}}
    directory = create_directory(
        path, [make_scenario("S")], METHODS, batch_size=10**4, study=study, sample_evidence=evidence
    )
    store_estimates(directory, "S", 10 + errors + simulated_biases)
    return Run(directory)


@pytest.mark.parametrize(
    ("biases", "error", "expected"),
    [((1.5, 0), 0.4, "switch"), ((0.6, 0), 0.4, "inconclusive"), ((0, 0), 0.1, "stay")],
)
def test_verdict_follows_real_biases_and_not_simulated_ones(tmp_path, biases, error, expected):
    evidence = make_evidence(biases, (error, 0.05), error)
    verdict = make_evidence_run(tmp_path, evidence, simulated_biases=(0.9, 0)).verdict()
    assert verdict.choice == expected
    expected_gain = 100 * (1 - (1 + max(biases[0] ** 2 - error**2, 0)) ** -0.5)
    assert verdict.gain == pytest.approx(expected_gain, abs=0.1)


@pytest.mark.parametrize(("bias", "expected"), [(0.5, "inconclusive"), (1.5, "switch")])
def test_verdict_without_real_biases_uses_simulated_difference_as_error(tmp_path, bias, expected):
    evidence = SampleEvidence(sample_size=100, degrees_of_freedom=99, baseline="current")
    assert make_evidence_run(tmp_path, evidence, (bias, 0)).verdict().choice == expected


@pytest.mark.parametrize(("real_bias", "expected"), [(0, []), (1.5, [(0, 0)])])
def test_losses_follow_real_biases(tmp_path, real_bias, expected):
    evidence = make_evidence((0, real_bias), (0.1, 0.3), 0.3)
    run = make_evidence_run(tmp_path, evidence, simulated_biases=(0, 1.5 - real_bias))
    assert choose_method(read_summary(run)).losses == expected


def test_verdict_asks_for_replications_only_if_they_could_decide(tmp_path):
    evidence = make_evidence((0.35, 0), (0.02, 0.02), 0.02, degrees_of_freedom=10**5)
    assert make_evidence_run(tmp_path / "few", evidence, (0, 0), 50).verdict().choice == "too close"
    assert make_evidence_run(tmp_path / "many", evidence).verdict().choice == "switch"


@pytest.mark.slow
@pytest.mark.parametrize("true_biases", [(0, 0), (0.7, 0), (0, 0.9), (1.5, 1.2)])
def test_compute_gain_interval_covers_true_gain(tmp_path, true_biases):
    covariance = np.array([[0.16, 0.04], [0.04, 0.09]])
    evidence = make_evidence((0, 0), np.sqrt(np.diag(covariance)), 0.17**0.5)
    summary = read_summary(make_evidence_run(tmp_path, evidence))
    errors = estimate_method_errors(summary, 0)
    true_gain = np.log((1 + true_biases[0] ** 2) / (1 + true_biases[1] ** 2))
    covered = []
    for biases in np.random.default_rng(1).multivariate_normal(true_biases, covariance, 400):
        sample_errors = errors._replace(biases=biases[:, None])
        _, lower, upper = compute_gain_interval(summary, sample_errors, np.zeros(2))
        covered.append(lower[1] <= true_gain <= upper[1])
    # At a bias of 0 the gain has a minimum, so the interval is conservative.
    assert 0.86 <= np.mean(covered) <= (0.95 if all(true_biases) else 1)
