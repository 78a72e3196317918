"""Matching the labels of control totals to a sample's categories."""

import pytest

from nrsim.preprocessing.control_totals.category_matching import CategoryMatcher


@pytest.mark.parametrize(
    ("categories", "labels", "levels", "expected"),
    [
        ("1.1 1.10", {}, "1.10 1.1", "1.10 1.1"),
        ("1.1 2", {}, "1.10 1.1 02", "1.10 1.1 2"),
        ("East east", {}, "east East", "east East"),
        ("no yes (missing)", {}, "TRUE FALSE NA", "yes no (missing)"),
        ("0 1", {}, "F M", "F M"),
        ("1 2", {}, "yes no", "yes no"),
        ("1 2 3", {1: "0", 2: "1", 3: "2"}, "0 1 2", "1 2 3"),
        ("1 2 3", {1: "0", 2: "1", 3: "2"}, "1 2 3", "1 2 3"),
        ("9007199254740993 9007199254740992", {}, "09007199254740993", "9007199254740993"),
    ],
)
def test_match_labels_returns_sample_categories(categories, labels, levels, expected):
    matched = CategoryMatcher(categories.split(), labels, is_text=True).match_labels(
        levels.split(), {}
    )
    assert list(matched.values()) == expected.split()


@pytest.mark.parametrize(
    ("categories", "labels", "levels", "message"),
    [
        ("East east", {}, "EAST", "'East' or 'east'"),
        ("01 1", {}, "1.0", "'01' or '1'"),
        ("1 2", {1: "2", 2: "1"}, "1 2", r"'1' \(2\) or '2' \(1\)"),
        ("1 2", {1: "Other", 2: "Other"}, "other", r"'1' \(Other\) or '2' \(Other\)"),
    ],
)
def test_match_labels_rejects_ambiguous_label(categories, labels, levels, message):
    with pytest.raises(ValueError, match=message):
        CategoryMatcher(categories.split(), labels).match_labels(levels.split(), {})
