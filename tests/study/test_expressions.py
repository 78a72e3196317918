"""Parsing and validation of expressions."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nrsim.study.expressions import parse_expression, quote_name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os').system('true')", "only the listed functions"),
        ("open('x')", "unknown function 'open'"),
        ("a.__class__", "has a dot"),
        ("a[0]", "only arithmetic"),
        ("lambda: 1", "cannot parse"),
        ("[a for a in b]", "cannot parse"),
        ("(a := 1)", "only arithmetic"),
        ("f'{a}'", "cannot parse"),
        ("exp(x=a)", "only arithmetic"),
        ("1j", "only arithmetic"),
        ("a = 1", "compare with =="),
        ("a ^ 2", r"\*\* for a power"),
        ("(a > 1) & b", "write and"),
        ("a && b", "write and, or, not"),
        ("(a", "parentheses do not match"),
        ("2 a", r"write \*"),
        ("a if b else 0", "write where"),
        ("expt(a)", "did you mean 'expit'"),
        ("clip(a, 1)", "takes 3"),
        ("band(a, 3, 1)", "increasing breakpoints"),
        ("a in [1, 2] == 0", "put parentheses"),
        ("a in b", "takes a list"),
        ("", "cannot parse"),
        ("9" * 400, "too large"),
        ("a + " * 5000 + "a", "over 10,000 characters"),
        ("a+" * 4000 + "a", "over 200 terms"),
        ("-" * 9000 + "a", "over 200 terms"),
    ],
)
def test_invalid_expression_raises_with_suggested_fix(text, message):
    with pytest.raises(ValueError, match=message):
        parse_expression(text)


@settings(derandomize=True, deadline=None)
@given(st.text(min_size=1).filter(lambda name: "`" not in name))
def test_quote_name_round_trips_any_name(name):
    assert parse_expression(f"{quote_name(name)} + 1").names == (name,)
