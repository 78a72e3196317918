"""The classes and cross-fitting defaults that all single-tree models share."""

import numpy as np
import pytest

from tests.studies import MODEL_KINDS
from tests.survey.models.samples import (
    evaluate_rule,
    make_synthetic_sample,
    make_training_data,
    predict_in_sample,
)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("kind", "settings"), [("cart", {"cp": 0.002}), ("chaid", {"alpha": 0.5})])
def test_tree_classes_are_sorted_by_mean_and_match_their_rules(kind, settings, seed):
    frame, target, weights = make_synthetic_sample(seed, is_binary=seed % 2, missing_rate=0.2)
    model = MODEL_KINDS[kind](min_leaf=20, **settings)
    prediction = predict_in_sample(model, make_training_data(frame, target, weights))
    means = []
    for code, rule in enumerate(prediction.classes.describe_classes()):
        in_leaf = evaluate_rule(rule, frame)
        assert np.array_equal(in_leaf, prediction.classes.codes == code)
        assert in_leaf.sum() >= 20
        means.append(np.average(target[in_leaf], weights=weights[in_leaf]))
    np.testing.assert_allclose(prediction.values, np.array(means)[prediction.classes.codes])
    assert len(means) > 4
    assert means == sorted(means)


@pytest.mark.parametrize("kind", ["tree", "chaid", "cart"])
def test_to_outcome_model_cross_fits_unless_folds_is_set(kind):
    model_class = MODEL_KINDS[kind]
    assert model_class().provides_classes
    assert model_class().to_outcome_model().folds == 5
    assert model_class(folds=0).to_outcome_model().folds == 0
