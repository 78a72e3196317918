"""User-facing exceptions, and helpers that format their messages.

An exception stores its location and its suggested fix as data. An option that they mention can
then be formatted as a keyword argument in Python, or as a flag on the command line.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from itertools import islice
from typing import NamedTuple

from nrsim.base.text import escape_unprintable, format_key_path, format_short_repr

# The location of a setting: table keys and zero-based list indices, from the outermost.
KeyPath = tuple[str | int, ...]


class SettingHint(NamedTuple):
    """A setting that a fix suggests, in the table that the error's `settings_table` names.

    Attributes:
        key: The setting's key, or its path within the table.
        value: The suggested value, or None to name only the key.
    """

    key: str | KeyPath
    value: object = None

    @property
    def key_path(self) -> KeyPath:
        return (self.key,) if isinstance(self.key, str) else self.key

    def format_toml(self) -> str:
        """Return the setting in TOML syntax, as in `decimal = ","`."""
        key = format_key_path(*self.key_path)
        return key if self.value is None else f"{key} = {_format_toml_value(self.value)}"


class ApiOption(NamedTuple):
    """An argument of a public function, which is also a command-line flag.

    Attributes:
        name: The keyword argument's name.
        entry: For an argument that is a table of settings, the entry that is meant.
    """

    name: str
    entry: SettingHint | None = None

    def format_python(self) -> str:
        """Return the option in Python syntax, as in `reps` or read={'decimal': ','}."""
        if self.entry is None:
            return f"`{self.name}`"
        text = "..." if self.entry.value is None else repr(self.entry.value)
        for segment in reversed(self.entry.key_path):
            text = f"{{{segment!r}: {text}}}"
        return f"{self.name}={text}"


# A fix is the concatenation of its formatted parts.
FixPart = str | ApiOption | SettingHint


class NrsimError(Exception):
    """An error whose message, `source: key: problem; fix`, needs no traceback."""

    exit_status = 1

    def __init__(
        self, problem: str, *fix: FixPart, key: KeyPath | ApiOption = (), source: object = ""
    ) -> None:
        """Store the components of the message.

        Args:
            problem: What is wrong.
            fix: The parts of the suggested fix, which are concatenated.
            key: The setting or the option that is wrong.
            source: The file or object that contains `key`.
        """
        super().__init__(problem)
        self.problem = problem
        self.fix = fix
        self.key = key
        self.source = str(source)
        # The study-file table, or the option, to which each `SettingHint` in `fix` belongs.
        self.settings_table: str | ApiOption = ApiOption("read")

    def __str__(self) -> str:
        return self.format_message(ApiOption.format_python)

    def format_message(self, format_option: Callable[[ApiOption], str]) -> str:
        """Return the message, with each option formatted by `format_option`."""

        def format_fix_part(part: FixPart) -> str:
            if isinstance(part, str):
                return part
            if isinstance(part, ApiOption):
                return format_option(part)
            if isinstance(self.settings_table, str):
                return f"{part.format_toml()} under [{self.settings_table}]"
            return format_option(ApiOption(self.settings_table.name, part))

        if isinstance(self.key, ApiOption):
            key = format_option(self.key)
        else:
            key = format_key_path(*self.key)
        message = ": ".join(filter(None, [self.source, key, self.problem]))
        fix = "".join(map(format_fix_part, self.fix))
        separator = " " if message.endswith("?") else "; "
        return escape_unprintable(separator.join(filter(None, [message, fix])))


class InputError(NrsimError, ValueError):
    """A study, SLURM profile, data file or option is invalid."""

    exit_status = 2


class SettingError(InputError):
    """A setting is invalid.

    Its `key` is relative. Each enclosing `error_location` prepends the path of its own table.
    """

    key: KeyPath


class RunError(NrsimError):
    """A run with valid input could not continue."""


class MethodError(NrsimError):
    """A method cannot produce weights or estimates for this sample."""


@contextmanager
def error_location(*key: str | int) -> Iterator[None]:
    """Attribute errors inside the context to the setting at `key`.

    A `SettingError` has `key` prepended to its own, and a plain `ValueError` is converted to a
    `SettingError`. Any other `InputError` already has its location, and propagates unchanged.
    """
    try:
        yield
    except SettingError as error:
        error.key = (*key, *error.key)
        raise
    except InputError:
        raise
    except ValueError as error:
        raise SettingError(str(error), key=key) from None


@contextmanager
def use_settings_table(table: str | ApiOption) -> Iterator[None]:
    """Make errors inside the context suggest their settings in `table`.

    `table` is the name of a study-file table, or an option that takes a table of settings.
    """
    try:
        yield
    except NrsimError as error:
        error.settings_table = table
        raise


def require_count(option: str, value: float, maximum: int, minimum: int = 1) -> int:
    """Return `value` as an int.

    Raises:
        InputError: `value` is not a whole number from `minimum` to `maximum`. The message names
            `option`.
    """
    if not (minimum <= value <= maximum and value == int(value)):
        problem = (
            f"{format_short_repr(value)} should be a whole number from {minimum} to {maximum:,}"
        )
        raise InputError(problem, key=ApiOption(option))
    return int(value)


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` of `items`, and count the rest, as in "a, b and 3 more".

    The separator is a semicolon if any unquoted item contains a comma.
    """
    iterator = iter(items)
    texts = [str(item) for item in islice(iterator, max_items)]
    has_unquoted_comma = any(", " in text and text[0] not in "'\"(" for text in texts)
    joined = ("; " if has_unquoted_comma else ", ").join(texts)
    omitted_count = sum(1 for _ in iterator)
    return f"{joined} and {omitted_count:,} more" if omitted_count else joined


def format_unknown_name(noun: str, name: object, valid_names: Iterable[object]) -> str:
    """Return a message that `name` is not a valid `noun`, such as "column" or "method".

    The message suggests the closest of `valid_names`, or lists them if none is close.
    """
    if not isinstance(name, str):
        return f"{format_short_repr(name)} should be the name of a {noun}"
    choices = [str(choice) for choice in valid_names]
    choices_by_casefold = {choice.casefold(): choice for choice in choices}
    if matches := get_close_matches(name.casefold(), choices_by_casefold, n=1):
        return f"unknown {noun} {name!r}; did you mean {choices_by_casefold[matches[0]]!r}?"
    if choices:
        return f"unknown {noun} {name!r}; choose from {format_list(map(repr, choices), 20)}"
    return f"unknown {noun} {name!r}; there are none to choose from"


def _format_toml_value(value: object) -> str:
    """Return `value` as an inline TOML value. Apart from tables, JSON has the same syntax."""
    if isinstance(value, dict):
        entries = (SettingHint(key, item).format_toml() for key, item in value.items())
        return f"{{ {', '.join(entries)} }}"
    return json.dumps(value, ensure_ascii=False)
