"""Apply `population.keep` to a real sample, whose nonrespondents lack some of its inputs."""

import ast
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from nrsim.base.arrays import BoolArray
from nrsim.preprocessing.columns import ColumnEvaluator
from nrsim.preprocessing.population import evaluate_condition
from nrsim.preprocessing.real_sample.training_sample import TrainingSample
from nrsim.study.expressions import Expression, parse_expression


class ScopedSample(NamedTuple):
    """The result of `restrict_to_scope`.

    Attributes:
        sample: The cases that the frame's variables do not rule out.
        pending_conditions: The parts of `keep` whose inputs must be imputed for nonrespondents.
    """

    sample: TrainingSample
    pending_conditions: list[Expression]


def restrict_to_scope(sample: TrainingSample) -> ScopedSample:
    """Drop the cases that fail a part of `population.keep` that is known for every case.

    The parts are the operands of its outermost `and`. With a separate population file, only the
    parts on covariates apply to the sample. Otherwise a respondent who fails another part because
    of a missing value becomes a nonrespondent.
    """
    study = sample.file.study
    settings = study.settings.population
    if not settings.keep:
        return ScopedSample(sample, [])
    conditions = _split_conjunction(parse_expression(settings.keep))
    is_known: Callable[[str], bool]
    if settings.from_sample is None:
        frame_columns = study.definitions.find_file_columns(study.schedule.get_known_covariates(0))
        is_known = frame_columns.intersection(sample.file.column_names).__contains__
    else:
        is_known = lambda name: sample.is_recorded_for_nonrespondents(name, 0)  # noqa: E731
    known = [condition for condition in conditions if all(map(is_known, condition.names))]
    sample = sample.take(find_kept_rows(sample, _load_inputs(sample, known), known))

    pending = [condition for condition in conditions if condition not in known]
    if settings.from_sample is None:
        return ScopedSample(sample, [])
    inputs = _load_inputs(sample, pending)
    is_incomplete = np.zeros(len(sample), dtype=bool)
    is_ruled_out = np.zeros(len(sample), dtype=bool)
    for condition in pending:
        has_missing_input = inputs[list(condition.names)].isna().any(axis=1).to_numpy()
        fails = ~evaluate_condition(_create_evaluator(sample, inputs), condition)
        is_incomplete |= fails & has_missing_input
        is_ruled_out |= fails & ~has_missing_input
    is_item_nonrespondent = sample.is_respondent & is_incomplete & ~is_ruled_out
    sample = sample.with_nonrespondents(is_item_nonrespondent)
    find_kept_rows(sample, inputs, pending)
    return ScopedSample(sample, pending)


def find_kept_rows(
    sample: TrainingSample, frame: pd.DataFrame, conditions: Sequence[Expression]
) -> BoolArray:
    """Return which cases of `sample` meet all `conditions`, given their values in `frame`.

    Raises:
        InputError: If no respondent does.
    """
    study = sample.file.study
    is_kept = np.ones(len(sample), dtype=bool)
    for condition in conditions:
        is_kept &= evaluate_condition(_create_evaluator(sample, frame), condition)
    if not (is_kept & sample.is_respondent).any():
        problem = f"no respondent in {sample.file.name} meets {study.settings.population.keep!r}"
        raise study.create_error(["population", "keep"], problem)
    return is_kept


def _split_conjunction(expression: Expression) -> list[Expression]:
    tree = expression.tree
    if not (isinstance(tree, ast.BoolOp) and isinstance(tree.op, ast.And)):
        return [expression]
    return [*_split_conjunction(expression.select_node(operand)) for operand in tree.values]


def _load_inputs(sample: TrainingSample, conditions: Sequence[Expression]) -> pd.DataFrame:
    return sample.load_columns((), {*condition.names for condition in conditions}).frame


def _create_evaluator(sample: TrainingSample, frame: pd.DataFrame) -> ColumnEvaluator:
    return ColumnEvaluator(sample.file.study, frame, sample.file.source_table.value_labels)
