"""Parsing of the entries of `[statistics]`, such as "mean(rent, where=urban) / mean(rent)"."""

import ast
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nrsim.base.errors import format_list
from nrsim.study.expressions import Expression, iter_operand_nodes, parse_expression
from nrsim.survey.estimation.statistics import (
    OPERATIONS,
    ArithmeticStatistic,
    Statistic,
    StatisticExpression,
)

_OPERATOR_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**"}


class ParsedStatistic(NamedTuple):
    """An entry of `[statistics]`, with the row-level variables that it needs.

    Attributes:
        statistic: A tree of arithmetic operations whose leaves are statistics such as means.
        variables: The expression of each argument and `where` condition, keyed by the name that
            the leaves use for it.
    """

    statistic: StatisticExpression
    variables: dict[str, Expression]

    @property
    def measured_names(self) -> set[str]:
        """The names in each leaf's first argument, which excludes conditions and regressors."""
        return {
            name
            for leaf in self.statistic.leaf_statistics
            for name in self.variables[leaf.variables[0]].names
        }


def parse_statistic_expression(text: str) -> Expression:
    """Parse `text` as an expression in which every kind of statistic is also a function."""
    return parse_expression(text, tuple(Statistic.get_kinds()))


def build_statistic(text: str, parameters: Mapping[str, float]) -> ParsedStatistic:
    """Build the statistic that `text` defines, substituting the values of `parameters`.

    Raises:
        ValueError: `text` is not an arithmetic combination of statistics and constants.
    """
    builder = _StatisticBuilder(parameters)
    statistic = builder.build_node(parse_statistic_expression(text).tree)
    if isinstance(statistic, float) or not statistic.leaf_statistics:
        raise ValueError(
            f"the expression has no statistic; use {format_list(Statistic.get_kinds())}"
        )
    # A leaf may store an argument as a constant, as a quantile does its probability.
    used_names = {
        name for leaf in statistic.leaf_statistics for name in (*leaf.variables, *leaf.where)
    }
    variables = {
        name: expression for name, expression in builder.variables.items() if name in used_names
    }
    return ParsedStatistic(statistic, variables)


class _StatisticBuilder:
    """Converts a syntax tree to a statistic, collecting the leaves' arguments in `variables`."""

    def __init__(self, parameters: Mapping[str, float]) -> None:
        self.parameters = parameters
        self.kinds = Statistic.get_kinds()
        self.variables: dict[str, Expression] = {}

    def build_node(self, node: ast.expr) -> StatisticExpression | float:
        """Return the statistic or the constant that `node` denotes."""
        match node:
            case ast.Constant(value=float() as number):
                return number
            case ast.Name(id=name) if name in self.parameters:
                return float(self.parameters[name])
            case ast.Name(id=name):
                raise ValueError(
                    f"{name!r} has a value for each person; use a statistic, such as mean({name})"
                )
            case ast.BinOp(left, operator, right) if type(operator) in _OPERATOR_SYMBOLS:
                operands = self.build_node(left), self.build_node(right)
                return ArithmeticStatistic(_OPERATOR_SYMBOLS[type(operator)], operands)
            case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
                symbol = "-" if isinstance(sign, ast.USub) else "+"
                return ArithmeticStatistic(symbol, (0.0, self.build_node(operand)))
            case ast.Call(ast.Name(id=function), arguments, keywords) if function in self.kinds:
                return self._build_leaf(function, arguments, keywords)
            case ast.Call(ast.Name(id=function), [argument]) if function in OPERATIONS:
                return ArithmeticStatistic(function, (self.build_node(argument),))
        raise ValueError(f"statistics can be combined only by {format_list(OPERATIONS, 20)}")

    def _build_leaf(
        self, kind: str, arguments: list[ast.expr], keywords: list[ast.keyword]
    ) -> Statistic:
        """Return the statistic for the call `kind(*arguments, where=...)`."""
        statistic_class = self.kinds[kind]
        minimum, maximum = statistic_class.argument_count_range
        if not minimum <= len(arguments) <= maximum:
            raise ValueError(f"{kind} takes {statistic_class.usage}")
        if [keyword.arg for keyword in keywords] not in ([], ["where"]):
            raise ValueError(f"{kind} has one named argument, as in where=female")
        # As in every other condition, any nonzero number is true.
        conditions = [
            ast.Compare(keyword.value, [ast.NotEq()], [ast.Constant(0.0)]) for keyword in keywords
        ]
        return statistic_class.from_arguments(
            list(map(self._register_variable, arguments)),
            tuple(map(self._register_variable, conditions)),
        )

    def _register_variable(self, node: ast.expr) -> str:
        """Add the row-level expression `node` to `variables`, and return its key."""
        for descendant in ast.walk(node):
            if isinstance(descendant, ast.Call) and ast.unparse(descendant.func) in self.kinds:
                function = ast.unparse(descendant.func)
                raise ValueError(f"{function}() cannot be inside another statistic")
        text = ast.unparse(node)
        names = tuple(dict.fromkeys(_iter_referenced_names(node)))
        # A column may itself be named `a - b`, so a compound expression's text is not a unique key.
        key = text if isinstance(node, ast.Name | ast.Constant) else f"`{text}` of {names}"
        self.variables[key] = Expression(text, node, names)
        return key


def _iter_referenced_names(node: ast.AST) -> Iterator[str]:
    """Yield the variable names in `node`, without the names of functions."""
    if isinstance(node, ast.Name):
        yield node.id
    for child in iter_operand_nodes(node):
        yield from _iter_referenced_names(child)
