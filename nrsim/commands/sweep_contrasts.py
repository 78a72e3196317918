"""Translate a swept parameter of a response mechanism into an odds ratio, for tipping points."""

import ast
from collections.abc import Iterator

import numpy as np
import pandas as pd

from nrsim.base.arrays import FloatArray, compute_rounded_quantiles
from nrsim.base.labels import format_value_label
from nrsim.simulation.builder import SimulationBuilder
from nrsim.store.manifest import SweepContrast
from nrsim.study.expressions import Expression, parse_expression
from nrsim.study.sweeps import ScenarioSpec

# The contrasts are computed on about this many of the population's rows.
MAX_EXAMINED_ROWS = 100_000


def describe_sweep_contrasts(builder: SimulationBuilder) -> Iterator[SweepContrast]:
    """Yield a contrast for each swept parameter that multiplies one term of one logit response."""
    definitions = builder.study.definitions
    first_specs = {spec.family: spec for spec in reversed(builder.study.scenario_specs)}
    for spec in first_specs.values():
        for parameter in filter(spec.parameters.__contains__, spec.sweep):
            uses = [
                (mechanism, expression)
                for _, mechanism in spec.settings.response_mechanisms
                if mechanism.expression
                and parameter
                in definitions.find_sources(
                    (expression := parse_expression(mechanism.expression)).names
                )
            ]
            if len(uses) == 1 and uses[0][0].link == "logit":
                yield from _describe_contrast(builder, spec, parameter, uses[0][1])


def _describe_contrast(
    builder: SimulationBuilder, spec: ScenarioSpec, parameter: str, expression: Expression
) -> Iterator[SweepContrast]:
    """Yield the contrast of `parameter`, if `expression` is linear in it through one variable."""
    eligible = builder.eligible_by_phase[-1]
    rows = np.arange(len(builder.columns)) if eligible is None else np.flatnonzero(eligible)
    rows = rows[:: len(rows) // MAX_EXAMINED_ROWS + 1]

    def evaluate_predictor(value: float) -> FloatArray:
        columns = builder.columns.with_parameters(spec.parameters | {parameter: value})
        return np.asarray(columns.evaluate(expression))[rows]

    at_zero, at_one, at_minus_two = map(evaluate_predictor, (0, 1, -2))
    term = (at_one - at_zero).round(9)
    if not (np.allclose(at_minus_two - at_zero, -2 * term) and np.ptp(term)):
        return
    names = _find_term_variables(builder, expression, parameter)
    if len(names) != 1:
        return
    [name] = names
    values = builder.columns[name][rows]
    codes, levels = pd.factorize(values, sort=True, use_na_sentinel=False)
    fields = {"family": spec.family, "parameter": parameter, "variable": name}
    if len(levels) == 2:
        first, second = (
            level if isinstance(level, str) else format_value_label(level) for level in levels
        )
        difference = term[codes == 1].mean() - term[codes == 0].mean()
        yield SweepContrast(**fields, levels=(first, second), coefficient=difference)
    elif len(np.unique(term)) == 2:
        condition = _find_condition(expression, name)
        if condition is not None:
            is_met = np.asarray(builder.columns.evaluate(condition))[rows] == 1
            difference = term[is_met].mean() - term[~is_met].mean()
            fields["variable"] = condition.text
            yield SweepContrast(**fields, levels=("false", "true"), coefficient=difference)
    elif not isinstance(values, pd.Categorical) and np.isfinite(values).all():
        order = np.argsort(values)
        changes = np.diff(term[order])
        quartiles = compute_rounded_quantiles(values, [0.25, 0.75])
        if ((changes >= 0).all() or (changes <= 0).all()) and quartiles[0] < quartiles[1]:
            [difference] = np.diff(np.interp(quartiles, values[order], term[order]))
            first, second = map(format_value_label, quartiles)
            yield SweepContrast(**fields, levels=(first, second), coefficient=difference)


def _find_term_variables(
    builder: SimulationBuilder, expression: Expression, parameter: str
) -> set[str]:
    """Return the variables in the summands of `expression` that depend on `parameter`."""
    definitions = builder.study.definitions
    tree = expression.tree
    if isinstance(tree, ast.BinOp) and isinstance(tree.op, ast.Add | ast.Sub):
        operands = map(expression.select_node, (tree.left, tree.right))
        return {*_find_term_variables(builder, operand, parameter) for operand in operands}
    if parameter not in definitions.find_sources(expression.names):
        return set()
    if isinstance(tree, ast.Name) and tree.id in definitions.expressions:
        return _find_term_variables(builder, definitions.expressions[tree.id], parameter)
    return set(expression.names) - definitions.parameter_names


def _find_condition(expression: Expression, name: str) -> Expression | None:
    """Return the only comparison in `expression` that reads `name`, if there is just one."""
    comparisons = [
        expression.select_node(node)
        for node in ast.walk(expression.tree)
        if isinstance(node, ast.Compare)
    ]
    matches = [comparison for comparison in comparisons if comparison.names == (name,)]
    return matches[0] if len(matches) == 1 else None
