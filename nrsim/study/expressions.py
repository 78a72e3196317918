"""The expression language of study files: parsing and validation.

Python's parser builds the syntax tree, but only the node types in `_TreeValidator` are accepted,
and `nrsim.study.evaluation` interprets them. Nothing is passed to `eval`, so a study file cannot
run code.
"""

import ast
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from numpy.random import Generator

from nrsim.base.errors import format_unknown_name
from nrsim.base.text import format_short_repr

MAX_EXPRESSION_LENGTH = 10_000
MAX_EXPRESSION_DEPTH = 200
# The variable that holds the zero-based row index, unless the file or the study defines the name.
ROW_INDEX_NAME = "row"
RANDOM_DRAW_NOT_ALLOWED = (
    "only [derive] and outcomes can have random draws, since the population is generated once;"
    " define the draw under [derive], and use its name here"
)


class Distribution(NamedTuple):
    """A probability distribution from which an expression can draw.

    Attributes:
        parameter_names: The parameters, in the order in which an expression passes them.
        constraint_text: The valid range of the parameters, for error messages.
        violates_constraint: Maps parameter arrays to a mask of the invalid elements.
        draw_values: Maps a generator, the parameter arrays and a size to the random values.
    """

    parameter_names: tuple[str, ...]
    constraint_text: str
    violates_constraint: Callable[..., Any]
    draw_values: Callable[..., Any]


DISTRIBUTIONS = {
    "bernoulli": Distribution(
        ("p",),
        "p from 0 to 1, as expit() or clip() gives",
        lambda p: (p < 0) | (p > 1),
        lambda generator, p, size: generator.random(size) < p,
    ),
    "exponential": Distribution(
        ("scale",), "a scale of 0 or more", lambda scale: scale < 0, Generator.exponential
    ),
    "gamma": Distribution(
        ("shape", "scale"),
        "a shape above 0 and a scale of 0 or more",
        lambda shape, scale: (shape <= 0) | (scale < 0),
        Generator.gamma,
    ),
    "normal": Distribution(
        ("mean", "sd"), "an sd of 0 or more", lambda _, sd: sd < 0, Generator.normal
    ),
    "poisson": Distribution(
        ("mean",),
        "a mean from 0 to 1e15",
        lambda mean: (mean < 0) | (mean > 1e15),
        Generator.poisson,
    ),
    "uniform": Distribution(
        ("low", "high"),
        "low <= high",
        lambda low, high: low > high,
        lambda generator, low, high, size: low + (high - low) * generator.random(size),
    ),
}
# The minimum and maximum number of arguments of each function.
FUNCTION_ARITIES = {
    "abs": (1, 1),
    "band": (2, 100),
    "clip": (3, 3),
    "exp": (1, 1),
    "expit": (1, 1),
    "log": (1, 1),
    "missing": (1, 1),
    "sqrt": (1, 1),
    "where": (3, 3),
    "per": (2, 2),
    **{
        name: (len(distribution.parameter_names), len(distribution.parameter_names))
        for name, distribution in DISTRIBUTIONS.items()
    },
}

_KEYWORDS = {"and", "or", "not", "in", "if", "else", "is"}
# The groups match a string literal, a backquoted name, a comment, and a bare name that is not the
# end of a number such as 1e5.
_TOKEN_PATTERN = re.compile(r"""("[^"]*"|'[^']*')|`([^`]+)`|(#[^\n]*)|(?<![\w.])([^\W\d]\w*)""")
_ARITHMETIC_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow)
# What error messages suggest in place of R's operators and functions.
_R_OPERATOR_EQUIVALENTS = {ast.BitXor: "** for a power", ast.BitAnd: "and", ast.BitOr: "or"}
_R_FUNCTION_EQUIVALENTS = {
    "ifelse": "where(condition, a, b)",
    "plogis": "expit",
    "cut": "band(x, 30, 45)",
    "rnorm": "normal(mean, sd)",
    "runif": "uniform(low, high)",
    "rbinom": "bernoulli(p)",
}


@dataclass(frozen=True)
class Expression:
    """A parsed and validated expression.

    Attributes:
        text: The source text.
        tree: The syntax tree, in which every numeric constant is a float.
        names: The distinct columns, derived variables and parameters that it reads.
    """

    text: str
    tree: ast.expr
    names: tuple[str, ...]

    @property
    def canonical_text(self) -> str:
        """The text with normalized spacing, and without comments or redundant parentheses."""
        return ast.unparse(self.tree)

    @property
    def is_random(self) -> bool:
        """Whether the expression draws from a distribution."""
        return _has_random_draw(self.tree)

    def select_node(self, node: ast.expr) -> Expression:
        """Return the subexpression `node` of `tree`. Its text is only for display."""
        identifiers = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        return Expression(
            ast.unparse(node), node, tuple(filter(identifiers.__contains__, self.names))
        )


@lru_cache(maxsize=4096)
def parse_expression(text: str, statistic_names: tuple[str, ...] = ()) -> Expression:
    """Parse `text`, and check that it uses only the supported syntax.

    Args:
        text: The source text, which may span lines and contain comments.
        statistic_names: Additional functions to allow, whose arguments the caller validates.

    Raises:
        ValueError: `text` is invalid. The message suggests a correction.
    """
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise ValueError(
            f"over {MAX_EXPRESSION_LENGTH:,} characters; define subexpressions under [derive]"
        )
    source, nodes_by_placeholder = _substitute_placeholders(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            python_tree = ast.parse(source, mode="eval").body
    except SyntaxError, ValueError:
        hint = _suggest_syntax_fix(source)
        raise ValueError(f"cannot parse {_format_excerpt(text)}; {hint}") from None
    except RecursionError, MemoryError:
        raise _create_depth_error() from None
    validator = _TreeValidator(nodes_by_placeholder, statistic_names)
    try:
        tree = validator.validate_node(python_tree, depth=0)
    except _UnsupportedSyntaxError as error:
        raise ValueError(f"in {_format_excerpt(text)}: {error}") from None
    return Expression(text, tree, tuple(dict.fromkeys(validator.referenced_names)))


def quote_name(name: str) -> str:
    """Return `name` as an expression must write it: in backquotes unless it is an identifier."""
    return name if re.fullmatch(r"[^\W\d]\w*", name) and name not in _KEYWORDS else f"`{name}`"


def get_constant_value(node: ast.expr) -> float | str | None:
    """Return the value of `node` if it is a literal or a negated number, and otherwise None."""
    match node:
        case ast.Constant(value=float() | str() as value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=float() as number)):
            return -number
    return None


def iter_operand_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the children of `node`. For a call, these are only its positional arguments."""
    yield from node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)


class _UnsupportedSyntaxError(Exception):
    """The expression is valid Python, but is outside the expression language."""


def _substitute_placeholders(text: str) -> tuple[str, dict[str, ast.expr]]:
    """Replace each name and string literal in `text` by a placeholder, and remove comments.

    Python's parser would reject some names (`class`, `Household Size`) and apply Unicode
    normalization to others.

    Returns:
        One line of Python source, and the original node of each placeholder.
    """
    nodes_by_placeholder: dict[str, ast.expr] = {}

    def replace_token(match: re.Match[str]) -> str:
        string_literal, quoted_name, comment, bare_name = match.groups()
        if comment:
            return ""
        if bare_name in _KEYWORDS:
            return bare_name
        placeholder = f"_{len(nodes_by_placeholder)}"
        if string_literal:
            nodes_by_placeholder[placeholder] = ast.Constant(string_literal[1:-1])
        else:
            nodes_by_placeholder[placeholder] = ast.Name(quoted_name or bare_name)
        return f" {placeholder} "

    return " ".join(_TOKEN_PATTERN.sub(replace_token, text).split()), nodes_by_placeholder


class _TreeValidator:
    """Copies a Python syntax tree, restoring its placeholders and rejecting unsupported nodes."""

    def __init__(
        self, nodes_by_placeholder: dict[str, ast.expr], statistic_names: tuple[str, ...]
    ) -> None:
        self.nodes_by_placeholder = nodes_by_placeholder
        self.statistic_names = statistic_names
        self.referenced_names: list[str] = []

    def validate_node(self, node: ast.expr, depth: int) -> ast.expr:
        """Return the validated copy of `node`, which is `depth` levels below the root."""
        if depth > MAX_EXPRESSION_DEPTH:
            raise _create_depth_error()

        def validate_child(child: ast.expr) -> ast.expr:
            return self.validate_node(child, depth + 1)

        match node:
            case ast.Name(id=placeholder) if placeholder in self.nodes_by_placeholder:
                original = self.nodes_by_placeholder[placeholder]
                if isinstance(original, ast.Name):
                    self.referenced_names.append(original.id)
                return original
            case ast.Constant(value=int() | float() as number):
                if not abs(number) < 1e300:
                    raise _UnsupportedSyntaxError("a number is too large")
                return ast.Constant(float(number))
            case ast.BinOp(left, operator, right) if isinstance(operator, _ARITHMETIC_OPERATORS):
                return ast.BinOp(validate_child(left), operator, validate_child(right))
            case ast.BinOp(op=operator) if type(operator) in _R_OPERATOR_EQUIVALENTS:
                raise _UnsupportedSyntaxError(f"write {_R_OPERATOR_EQUIVALENTS[type(operator)]}")
            case ast.UnaryOp(ast.USub() | ast.UAdd() | ast.Not() as unary_operator, operand):
                return ast.UnaryOp(unary_operator, validate_child(operand))
            case ast.BoolOp(connective, operands):
                return ast.BoolOp(connective, list(map(validate_child, operands)))
            case ast.Compare():
                return self._validate_comparison(node, validate_child)
            case ast.Call():
                return self._validate_call(node, validate_child)
            case ast.IfExp():
                raise _UnsupportedSyntaxError("write where(condition, a, b)")
            case ast.Attribute():
                raise _UnsupportedSyntaxError("quote a name that has a dot in it, as in `hh.size`")
        raise _create_unsupported_node_error()

    def _validate_comparison(
        self, node: ast.Compare, validate_child: Callable[[ast.expr], ast.expr]
    ) -> ast.expr:
        """Return a copy of `node` in which the right operand of `in` is a list of literals."""
        if any(isinstance(operator, ast.In | ast.NotIn) for operator in node.ops[:-1]):
            raise _UnsupportedSyntaxError("put parentheses around `x in [...]` before comparing it")
        left = validate_child(node.left)
        comparators: list[ast.expr] = []
        for operator, right in zip(node.ops, node.comparators, strict=True):
            if isinstance(operator, ast.Is | ast.IsNot):
                raise _UnsupportedSyntaxError("compare with == or !=, or use missing(column)")
            if not isinstance(operator, ast.In | ast.NotIn):
                comparators.append(validate_child(right))
                continue
            elements = right.elts if isinstance(right, ast.List | ast.Tuple | ast.Set) else [right]
            choices = list(map(validate_child, elements))
            if not choices or any(get_constant_value(choice) is None for choice in choices):
                raise _UnsupportedSyntaxError(
                    "`in` takes a list of numbers or text, such as [1, 2]"
                )
            comparators.append(ast.List(choices))
        return ast.Compare(left, node.ops, comparators)

    def _validate_call(
        self, node: ast.Call, validate_child: Callable[[ast.expr], ast.expr]
    ) -> ast.expr:
        """Return a copy of `node` in which the grouping of `per` is always a list."""
        placeholder = node.func.id if isinstance(node.func, ast.Name) else ""
        function = self._get_original_text(placeholder)
        if function in self.statistic_names:
            keywords = [
                ast.keyword(self._get_original_text(keyword.arg), validate_child(keyword.value))
                for keyword in node.keywords
            ]
            return ast.Call(ast.Name(function), list(map(validate_child, node.args)), keywords)
        if node.keywords and function in DISTRIBUTIONS:
            usage = f"{function}({', '.join(DISTRIBUTIONS[function].parameter_names)})"
            raise _UnsupportedSyntaxError(
                f"give the arguments without names, in the order of {usage}"
            )
        if node.keywords:
            raise _create_unsupported_node_error()
        if not isinstance(self.nodes_by_placeholder.get(placeholder), ast.Name):
            raise _UnsupportedSyntaxError(
                "write * between factors; only the listed functions can be called"
            )
        if function == "per" and len(node.args) == 2:
            grouping, draw = node.args
            columns = grouping.elts if isinstance(grouping, ast.List) else [grouping]
            arguments = [ast.List(list(map(validate_child, columns))), validate_child(draw)]
        else:
            arguments = list(map(validate_child, node.args))
        self._check_arguments(function, arguments)
        return ast.Call(ast.Name(function), arguments, [])

    def _check_arguments(self, function: str, arguments: list[ast.expr]) -> None:
        """Raise unless `function` is a built-in function that accepts `arguments`."""
        if function in _R_FUNCTION_EQUIVALENTS:
            raise _UnsupportedSyntaxError(f"write {_R_FUNCTION_EQUIVALENTS[function]}")
        if function not in FUNCTION_ARITIES:
            valid_names = [*FUNCTION_ARITIES, *self.statistic_names]
            raise _UnsupportedSyntaxError(format_unknown_name("function", function, valid_names))
        minimum, maximum = FUNCTION_ARITIES[function]
        if not minimum <= len(arguments) <= maximum:
            expected = minimum if minimum == maximum else f"{minimum} to {maximum}"
            raise _UnsupportedSyntaxError(
                f"{function} takes {expected} argument(s), not {len(arguments)}"
            )
        if function == "band":
            constants = map(get_constant_value, arguments[1:])
            breaks = [value if isinstance(value, float) else math.nan for value in constants]
            if not all(lower < upper for lower, upper in pairwise([-math.inf, *breaks])):
                raise _UnsupportedSyntaxError(
                    "band takes increasing breakpoints, as in band(age, 30, 45, 65)"
                )
        if function == "per" and not _has_random_draw(arguments[1]):
            raise _UnsupportedSyntaxError(
                "per needs the draw written inside it, as in per(school, normal(0, 1))"
            )

    def _get_original_text(self, placeholder: str | None) -> str:
        """Return the text that `placeholder` replaced, or "" if it is not a placeholder."""
        if placeholder not in self.nodes_by_placeholder:
            return ""
        return ast.unparse(self.nodes_by_placeholder[placeholder])


def _has_random_draw(tree: ast.expr) -> bool:
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return any(ast.unparse(call.func) in DISTRIBUTIONS for call in calls)


def _format_excerpt(text: str) -> str:
    return format_short_repr(" ".join(text.split()))


def _create_depth_error() -> ValueError:
    return ValueError(
        f"over {MAX_EXPRESSION_DEPTH} terms or nesting levels; define subexpressions under [derive]"
    )


def _create_unsupported_node_error() -> _UnsupportedSyntaxError:
    functions = ", ".join(FUNCTION_ARITIES)
    return _UnsupportedSyntaxError(
        f"only arithmetic, comparisons, and, or, not, in and {functions} are allowed"
    )


def _suggest_syntax_fix(source: str) -> str:
    """Return the most likely fix for `source`, which Python's parser rejected."""
    if source.count("(") != source.count(")"):
        return "its parentheses do not match"
    if re.search(r"(?<![=!<>])=(?!=)", source):
        return "compare with ==, not ="
    if "%in%" in source or "% in %" in source:
        return "write x in [1, 2]"
    if re.search(r"&&|\|\||!(?!=)", source):
        return "write and, or, not"
    return "write * between factors, and quote names with spaces or symbols, as in `Household Size`"
