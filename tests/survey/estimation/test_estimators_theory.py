"""Estimators and their variances against theoretical results."""

from itertools import combinations, product
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from nrsim.survey.sampling.sample import INDEPENDENT_STRATUM, Sample, SampledUnits
from nrsim.survey.variance.influence import ResponseVarianceTerms
from nrsim.survey.variance.taylor import compute_between_psu_variance, compute_within_psu_variance
from tests.studies import make_households, make_study, simulate_estimates, simulate_replication

TINY_POPULATION = pd.DataFrame(
    {
        "household": [0, 0, 0, 1, 2, 2],
        "pi": [0.8, 0.8, 0.8, 0.3, 0.5, 0.5],
        "p": [0.9, 0.5, 0.7, 0.6, 0.4, 0.8],
        "female": [0, 1, 0, 1, 0, 1],
        "y": [1.0, 4.0, 2.0, 8.0, 3.0, 6.0],
    }
)


def enumerate_subsets(probabilities):
    """Yield every outcome of independent draws, with its probability."""
    for flags in product([False, True], repeat=len(probabilities)):
        flags = np.array(flags, dtype=bool)
        yield flags, np.where(flags, probabilities, 1 - probabilities).prod()


@pytest.mark.slow
def test_simulation_matches_exact_enumeration():
    pi, p, y, female = (TINY_POPULATION[name].to_numpy() for name in ("pi", "p", "y", "female"))
    outcomes = {"full": [], "unadjusted": [], "oracle": [], "cells": []}
    for households, sample_probability in enumerate_subsets(np.array([0.8, 0.3, 0.5])):
        is_sampled = households[TINY_POPULATION["household"]]
        for responded, response_probability in enumerate_subsets(p[is_sampled]):
            is_respondent = np.zeros(len(is_sampled), dtype=bool)
            is_respondent[is_sampled] = responded
            rate = np.array(
                [
                    (is_respondent / pi)[female == f].sum()
                    / max((is_sampled / pi)[female == f].sum(), 1e-9)
                    for f in female
                ]
            )
            weights = (
                is_sampled / pi,
                is_respondent / pi,
                is_respondent / pi / p,
                is_respondent / pi / np.maximum(rate, 1e-9),
            )
            for name, w in zip(outcomes, weights, strict=True):
                if w.any():
                    outcomes[name].append(
                        (w @ y / w.sum(), sample_probability * response_probability)
                    )

    methods = {
        "full": {"full_sample": True},
        "unadjusted": {},
        "oracle": {"response_model": "oracle"},
        "cells": {"response_model": "cells"},
    }
    simulated = simulate_estimates(
        make_study(
            methods,
            frame=TINY_POPULATION,
            population={"covariates": ["female"]},
            outcomes={"y": {}},
            design={"kind": "poisson", "size": "pi", "expected_sample": pi.sum()},
            response={"expression": "p", "link": "identity"},
        ),
        replication_count := 4000,
    )
    for name, rows in simulated.groupby("method"):
        values, probabilities = np.array(outcomes[name]).T
        estimates = rows["estimate"].dropna().to_numpy()
        failure_probability = 1 - probabilities.sum()
        mean = np.average(values, weights=probabilities)
        standard_deviation = np.average((values - mean) ** 2, weights=probabilities) ** 0.5
        assert abs(estimates[:, None] - values).min(axis=1).max() < 1e-12
        assert abs(estimates.mean() - mean) < 3.5 * standard_deviation / len(estimates) ** 0.5
        assert (
            abs(rows["error"].notna().mean() - failure_probability)
            < 3.5 * (failure_probability / replication_count) ** 0.5
        )


def _enumerate_first_stage(kind):
    if kind == "poisson":
        pi = np.array([0.8, 0.3, 0.5])
        return [
            (np.flatnonzero(flags), sample_probability, pi, INDEPENDENT_STRATUM)
            for flags, sample_probability in enumerate_subsets(pi)
        ]
    return [(np.array(pair), 1 / 3, np.full(3, 2 / 3), 0) for pair in combinations(range(3), 2)]


def _enumerate_responses(sample, p, stage, fielded):
    """Yield every possible set of respondents among `fielded`, with its probability."""
    units = np.arange(len(sample)) if stage is None else sample.stages[stage].unit_indices
    _, first, unit_indices = np.unique(units[fielded], return_index=True, return_inverse=True)
    for responded, response_probability in enumerate_subsets(p[fielded][first]):
        yield fielded[responded[unit_indices]], response_probability


def _make_response_terms(respondents, stage_index, propensities, terms):
    phase = SimpleNamespace(
        fielded_cases=SimpleNamespace(sample_indices=respondents),
        respondent_indices=np.arange(len(respondents)),
        response_stage_index=stage_index,
    )
    return ResponseVarianceTerms(phase, propensities[respondents], terms[:, respondents], 0)


@pytest.mark.parametrize("screened_by", [None, 0], ids=["person", "household"])
@pytest.mark.parametrize("per_cluster", [2, 3])
@pytest.mark.parametrize("kind", ["poisson", "srs"])
def test_variance_is_exactly_unbiased_for_two_stages_and_two_phases(kind, per_cluster, screened_by):
    members = [np.flatnonzero(TINY_POPULATION["household"] == index) for index in range(3)]
    y = TINY_POPULATION["y"].to_numpy()
    interview_propensities = TINY_POPULATION["p"].to_numpy()
    screener_propensities = interview_propensities[::-1]
    if screened_by is not None:
        screener_propensities = np.array([0.9, 0.4, 0.7])[TINY_POPULATION["household"]]
    realizations = []  # the estimate, its estimated variance, and the probability
    for households, psu_probability, pi, stratum in _enumerate_first_stage(kind):
        if not len(households):
            realizations.append((0, 0, psu_probability))
            continue
        psu_members = [members[household] for household in households]
        choices = [list(combinations(rows, min(len(rows), per_cluster))) for rows in psu_members]
        sample_probability = psu_probability / np.prod(list(map(len, choices)))
        for subsamples in product(*choices):
            rows = np.concatenate(subsamples)
            counts = np.array(list(map(len, subsamples)))
            psus = np.repeat(np.arange(len(households)), counts)
            cases = np.arange(len(rows))
            fractions = (counts / list(map(len, psu_members)))[psus]
            stages = (
                SampledUnits(psus, pi[households], np.full(len(households), stratum)),
                SampledUnits(cases, fractions, np.where(fractions < 1, psus, INDEPENDENT_STRATUM)),
            )
            sample = Sample(rows, 1 / (pi[households][psus] * fractions), stages)
            p1, p2 = screener_propensities[rows], interview_propensities[rows]
            for screened, screener_probability in _enumerate_responses(
                sample, p1, screened_by, cases
            ):
                for respondents, interview_probability in _enumerate_responses(
                    sample, p2, None, screened
                ):
                    terms = (np.isin(cases, respondents) * sample.weights * y[rows] / p1 / p2)[None]
                    response_terms = (
                        _make_response_terms(screened, screened_by, p1, terms),
                        _make_response_terms(respondents, None, p2, terms),
                    )
                    variance = compute_between_psu_variance(sample, terms)
                    variance += compute_within_psu_variance(
                        sample, terms, response_terms, has_known_total=False
                    )
                    probability = sample_probability * screener_probability * interview_probability
                    realizations.append((terms.sum(), variance[0], probability))
    totals, variances, probabilities = np.array(realizations).T
    assert probabilities @ totals == pytest.approx(y.sum())
    assert probabilities @ variances == pytest.approx(
        probabilities @ (totals - y.sum()) ** 2, rel=1e-12
    )


def test_single_weighting_class_equals_no_adjustment():
    methods = {
        "unadjusted": {},
        "one class": {"response_model": "logistic", "classes": 1},
        "one leaf": {"response_model": "stump"},
        "one cell": {"response_model": "cells", "covariates": ["same"]},
    }
    options = {"models": {"stump": {"kind": "tree", "min_leaf": 10_000}}, "derive": {"same": "1"}}
    rows = simulate_estimates(
        make_study(
            methods,
            population={"covariates": ["age", "same"]},
            estimands=["mean", "total"],
            **options,
        ),
        5,
    )
    for column in ("estimate", "standard_error"):
        wide = rows.pivot(index=["replicate", "estimand"], columns="method", values=column)
        np.testing.assert_allclose(wide.div(wide["unadjusted"], axis=0), 1, rtol=1e-12)


def test_doubly_robust_with_exact_outcome_model_equals_full_sample():
    methods = {
        "full": {"full_sample": True},
        "robust": {"outcome_model": "cells", "doubly_robust": True},
    }
    exact = make_study(
        methods,
        population={"covariates": ["region", "female"]},
        outcomes={"y": {"expression": "2*female + 5*(region == 'south')"}},
        estimands=["mean", "total"],
        domains=["degree"],
    )
    results = simulate_replication(exact).results
    np.testing.assert_allclose(results["robust"].estimates, results["full"].estimates)
    np.testing.assert_allclose(results["robust"].standard_errors, results["full"].standard_errors)


def test_doubly_robust_is_unbiased_if_either_model_is_correct():
    methods = {
        "unadjusted": {},
        "outcome right": {"outcome_model": "logistic", "doubly_robust": True},
        "response right": {
            "outcome_model": "poor",
            "response_model": "oracle",
            "doubly_robust": True,
        },
    }
    models = {"poor": {"kind": "cells", "columns": ["female"]}}
    rows = simulate_estimates(make_study(methods, outcomes={"spend": {}}, models=models), 300)
    errors = (rows["estimate"] - rows["truth"]).groupby(rows["method"])
    z = (errors.mean() / errors.sem()).abs()
    assert z["unadjusted"] > 15
    assert z.drop("unadjusted").max() < 3


@pytest.mark.parametrize("block_cells", [1000, 50_000])
def test_domain_estimates_match_pandas(block_cells, monkeypatch):
    monkeypatch.setattr("nrsim.survey.estimation.estimators.MAX_BLOCK_CELLS", block_cells)
    frame = make_households()
    options = {"estimands": ["mean", "total"], "domains": [["region", "female"], "degree"]}
    options |= {"population": {"respondent_only": ["degree"]}, "outcomes": {"spend": {}}}
    study = make_study({"m": {"response_model": "logistic"}}, **options)
    replication = simulate_replication(study)
    rows = simulate_estimates(study, 1).set_index(["estimand", "domain"])
    respondents = frame.iloc[replication.sample.rows[replication.is_respondent]].assign(
        w=replication.results["m"].weighting.weights
    )
    for label, query in {
        "region=west, female=1": "region == 'west' and female == 1",
        "degree=0": "degree == 0",
    }.items():
        domain_respondents = respondents.query(query)
        population_values = frame.query(query)["spend"]
        assert rows["estimate"]["total", label] == pytest.approx(
            domain_respondents["w"] @ domain_respondents["spend"]
        )
        assert rows["estimate"]["mean", label] == pytest.approx(
            np.average(domain_respondents["spend"], weights=domain_respondents["w"])
        )
        assert rows["truth"]["total", label] == pytest.approx(population_values.sum())
        assert rows["truth"]["mean", label] == pytest.approx(population_values.mean())


def test_weighted_census_represents_sum_of_its_weights():
    frame = make_households()
    methods = {"full": {"full_sample": True}, "raked": {"rake": ["region"]}}
    census = make_study(methods, design={"kind": "census", "weight": "age"}, estimands=["total"])
    full = simulate_estimates(census, 1).iloc[0]
    assert full["estimate"] == pytest.approx(frame["age"] @ frame["smokes"]) == full["truth"]
    assert full["standard_error"] == 0
    assert simulate_replication(census).results["raked"].weighting.weights.sum() == pytest.approx(
        frame["age"].sum()
    )


def test_empty_domain_has_zero_total_and_no_mean():
    options = {
        "derive": {"first": "household == 0"},
        "domains": ["first"],
        "estimands": ["mean", "total"],
    }
    rows = simulate_estimates(make_study(**options), 1).set_index(["estimand", "domain"])
    assert rows["estimate"]["total", "first=1"] == 0
    assert rows["error"].dropna().to_dict() == {
        ("mean", "first=1"): "no respondents in this domain"
    }
