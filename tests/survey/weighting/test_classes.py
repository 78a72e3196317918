"""Collapsing classes, against a naive implementation."""

from types import SimpleNamespace

import numpy as np
import pytest

import nrsim
from nrsim.survey.partition import ClassPartition
from nrsim.survey.weighting.classes import collapse_classes
from tests.studies import make_builder, make_study
from tests.survey.weighting.helpers import (
    simulate_weighted_sample,
)


def collapse_naively(codes, responded, weights, distances, min_respondents, max_factor):
    groups = [[index] for index in range(len(distances) + 1)]

    def count_respondents(group):
        return responded[np.isin(codes, group)].sum()

    def compute_response_rate(group):
        in_group = np.isin(codes, group)
        return np.average(responded[in_group], weights=weights[in_group])

    while len(groups) > 1 and (
        undersized := [
            g
            for g in groups
            if count_respondents(g) < min_respondents or 1 / compute_response_rate(g) > max_factor
        ]
    ):
        position = groups.index(group := min(undersized, key=count_respondents))
        neighbors = [n for n in (position - 1, position + 1) if 0 <= n < len(groups)]
        other = min(
            neighbors,
            key=lambda n: (
                distances[groups[min(n, position)][-1]],
                abs(compute_response_rate(groups[n]) - compute_response_rate(group)),
            ),
        )
        first = min(position, other)
        groups[first : first + 2] = [groups[first] + groups[first + 1]]
    return [index for index, group in enumerate(groups) for _ in group]


@pytest.mark.parametrize("seed", range(40))
def test_collapse_classes_matches_naive_implementation(seed):
    rng = np.random.default_rng(seed)
    class_count = rng.integers(1, 15)
    codes = np.append(
        np.arange(class_count), rng.choice(class_count, 150, p=rng.dirichlet(np.ones(class_count)))
    )
    responded = rng.random(len(codes)) < rng.uniform(0.2, 1, class_count)[codes]
    responded[:class_count] = True
    weights, distances = (
        rng.uniform(1, 3, len(codes)),
        -rng.integers(0, 3, class_count - 1).astype(float),
    )
    min_respondents, max_factor = int(rng.integers(1, 25)), rng.uniform(1.3, 3)
    cases = SimpleNamespace(replicate_factors=np.ones(len(codes)))
    phase = SimpleNamespace(responded=responded, fielded_cases=cases, in_reference_sample=None)
    _, collapsed_codes, was_absorbed = collapse_classes(
        ClassPartition(codes, distances, list), phase, weights, min_respondents, max_factor
    )
    assert collapsed_codes.tolist() == collapse_naively(
        codes, responded, weights, distances, min_respondents, max_factor
    )
    assert was_absorbed.sum() == class_count - collapsed_codes[-1] - 1


def test_cells_collapse_on_their_last_column_until_limits_are_met():
    method = {"response_model": "cells", "covariates": ["female", "age"]}
    sample, weighting = simulate_weighted_sample(
        method | {"min_respondents": 20, "max_factor": 2.5}
    )
    respondents = sample.query("final > 0")
    factors = (respondents["final"] / respondents["base"]).round(9)
    assert factors.max() <= 2.5
    assert factors.value_counts().min() >= 20
    assert 3 < weighting.counts["classes"] < 12
    assert weighting.weight_fractions["merged"] > 0.5
    totals = sample.groupby("female")[["base", "final"]].sum()
    np.testing.assert_allclose(totals["final"], totals["base"])


def test_max_factor_is_rejected_for_a_model_without_classes():
    with pytest.raises(nrsim.InputError, match=r"m\.max_factor: this collapses classes"):
        make_builder(make_study({"m": {"response_model": "logistic", "max_factor": 2}}))
