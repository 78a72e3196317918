"""The meaning of a swept parameter, read from the response expression."""

import math

import pytest

from nrsim.commands.sweep_contrasts import describe_sweep_contrasts
from tests.studies import make_builder, make_households, make_study


def describe_contrasts(expression, **response):
    study = make_study(
        response={"expression": expression} | response, scenario={"parameters": {"gap": [0, 0.1]}}
    )
    return list(describe_sweep_contrasts(make_builder(study)))


@pytest.mark.parametrize(
    ("expression", "variable", "levels", "coefficient"),
    [
        ("0.01*age - 2*gap*smokes", "smokes", ("0", "1"), -2),
        ("gap*(age > 60)", "age > 60.0", ("false", "true"), 1),
        ("gap*(region == 'south')/2", "region == 'south'", ("false", "true"), 0.5),
    ],
)
def test_describe_sweep_contrasts_compares_two_groups(expression, variable, levels, coefficient):
    [contrast] = describe_contrasts(expression)
    assert (contrast.variable, contrast.levels) == (variable, levels)
    assert contrast.coefficient == pytest.approx(coefficient)


def test_describe_sweep_contrasts_compares_quartiles_of_a_number():
    [contrast] = describe_contrasts("gap*log(age)")
    lower, upper = map(float, contrast.levels)
    assert [lower, upper] == pytest.approx(make_households().age.quantile([0.25, 0.75]), abs=1)
    assert contrast.coefficient == pytest.approx(math.log(upper / lower))


@pytest.mark.parametrize(
    ("expression", "response"),
    [
        ("gap*gap*smokes", {}),
        ("gap*abs(age - 30)", {}),
        ("gap*age*female", {}),
        ("0.5 + gap*smokes", {"link": "identity"}),
    ],
)
def test_describe_sweep_contrasts_omits_what_is_not_one_odds_ratio(expression, response):
    assert describe_contrasts(expression, **response) == []
