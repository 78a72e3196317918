"""Validation, type conversion and loss reporting shared by the writers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from nrsim.base.errors import InputError, format_list
from nrsim.base.text import format_short_repr
from nrsim.io.calendars import Calendar
from nrsim.io.columns import EXACT_INTEGER_LIMIT, decode_dictionary, get_max_magnitude, is_text
from nrsim.io.encoding import find_undecodable_row, has_undecodable_bytes, suggest_encoding
from nrsim.io.source_table import SourceTable, SourceVariable, cast_to_text

CHUNK_BYTES = 2**23
OTHER_FORMAT_ADVICE = "or write a .csv or .parquet file"
USER_MISSING_LOSS = "User-missing codes were written as ordinary values in"

# Stata reserves doubles from this value upward for missing values.
_STATA_DOUBLE_LIMIT = 2.0**1023


class ConversionLosses:
    """A record of the information that an output format could not preserve."""

    def __init__(self) -> None:
        self._columns_by_description: dict[str, list[str]] = defaultdict(list)

    def record_loss(self, description: str, *columns: str) -> None:
        """Record that the loss `description` affects `columns`, or the whole file if none."""
        self._columns_by_description[description] += columns

    def format_messages(self) -> list[str]:
        """Return one sentence per kind of loss, listing up to five affected columns."""
        messages = []
        for description, columns in self._columns_by_description.items():
            names = format_list(map(repr, dict.fromkeys(columns)), 5)
            messages.append(f"{description}: {names}." if columns else f"{description}.")
        return messages

    def truncate_text(
        self, text: str, max_length: int, subject: str, *columns: str, in_bytes: bool = True
    ) -> str:
        """Truncate `text` to `max_length` UTF-8 bytes, or characters if `in_bytes` is false.

        Any truncation is recorded for `columns`, in a sentence that starts with `subject`.
        """
        if in_bytes:
            truncated = text.encode()[:max_length].decode(errors="ignore")
        else:
            truncated = text[:max_length]
        if truncated != text:
            unit = "bytes" if in_bytes else "characters"
            self.record_loss(f"{subject} truncated to {max_length:,} {unit}", *columns)
        return truncated


def iterate_row_chunks(row_count: int, bytes_per_row: int) -> Iterator[slice]:
    """Split `row_count` rows into consecutive slices of about `CHUNK_BYTES` bytes."""
    step = max(CHUNK_BYTES // max(bytes_per_row, 1), 1)
    return (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))


def get_max_text_bytes(variable: SourceVariable) -> int:
    """Return the length in bytes of the longest stored value of the text `variable`."""
    return pc.max(pc.binary_length(variable.stored_values)).as_py() or 0


# Validation


def reject_invalid_names(names: Sequence[str], find_problem: Callable[[str], str | None]) -> None:
    """Raise one `InputError` that lists all `names` for which `find_problem` returns a reason."""
    invalid_names = [
        f"{format_short_repr(name)} ({reason})" for name in names if (reason := find_problem(name))
    ]
    if invalid_names:
        problem = f"cannot have a column named {format_list(invalid_names, 20)}"
        pronoun = "them" if len(invalid_names) > 1 else "it"
        raise InputError(problem, f"rename {pronoun}, {OTHER_FORMAT_ADVICE}")


def reject_duplicate_names(names: Sequence[str], normalize: Callable[[str], str] = str) -> None:
    """Raise `InputError` if two of `names` are equal after `normalize` is applied."""
    names_by_key: dict[str, str] = {}
    for name in names:
        if (key := normalize(name)) in names_by_key:
            problem = f"cannot have both a column {names_by_key[key]!r} and a column {name!r}"
            raise InputError(problem, "rename one, or write a .csv file")
        names_by_key[key] = name


def reject_unsupported_text(variables: Sequence[SourceVariable], max_bytes: int) -> None:
    """Raise `InputError` if a text value in `variables` exceeds `max_bytes` or contains a NUL."""
    for variable in variables:
        cells = variable.stored_values
        if not is_text(cells):
            continue
        is_too_long = pc.greater(pc.binary_length(cells), max_bytes)
        for is_invalid, problem in [
            (is_too_long, f"text of more than {max_bytes:,} bytes"),
            (pc.match_substring(cells, "\0"), "text with a zero byte"),
        ]:
            if (row_index := pc.index(is_invalid, True).as_py()) >= 0:
                location = f"as in row {row_index + 1:,} of column {variable.name!r}"
                fix = f"change it, {OTHER_FORMAT_ADVICE}"
                raise InputError(f"cannot store {problem}, {location}", fix)


def reject_corrupt_columns(table: SourceTable, writes_dates_as_text: bool = False) -> None:
    """Raise `InputError` if `table` has undecodable bytes or malformed Arrow data.

    Such data can at best be copied to a file in the source's format. If `writes_dates_as_text` is
    true, a date that is too distant to format also counts as malformed.
    """
    if has_undecodable_bytes(table.label, *table.notes):
        problem = "cannot store the undecodable bytes in the file's label or notes"
        raise InputError(problem, *suggest_encoding())
    for variable in table.variables:
        column = f"column {variable.name!r}"
        if table.source_format in ("parquet", "DataFrame"):
            if reason := _find_arrow_defect(variable.values, writes_dates_as_text):
                problem = f"cannot store {column}, which is malformed ({reason})"
                raise InputError(problem, "correct it, or write a .parquet file")
            continue
        labels = [variable.label, *map(str, variable.value_labels), *variable.value_labels.values()]
        row_index = find_undecodable_row(variable.stored_values)
        if row_index >= 0 or has_undecodable_bytes(*labels):
            location = f"row {row_index + 1:,}" if row_index >= 0 else "the labels"
            problem = f"cannot store the undecodable bytes in {location} of the sample's {column}"
            raise InputError(problem, *suggest_encoding())


def _find_arrow_defect(cells: pa.ChunkedArray, writes_dates_as_text: bool) -> str | None:
    """Return why `cells` is invalid, or None. Arrow does not validate data read from parquet."""
    try:
        cells.validate(full=True)
        if pa.types.is_nested(cells.type):
            cast_to_text(cells)
        elif writes_dates_as_text and pa.types.is_temporal(cells.type):
            is_out_of_range = pc.match_substring(cast_to_text(cells), "out of range")
            return "a date is out of range" if pc.any(is_out_of_range).as_py() else None
    except (pa.ArrowException, ValueError, OverflowError) as error:
        return str(error).rpartition("Invalid: ")[2][:200]
    return None


# Conversion for Stata and SPSS


def convert_to_numeric_or_text(
    variable: SourceVariable, calendar: Calendar, losses: ConversionLosses
) -> SourceVariable:
    """Convert a variable from another format to numbers or text, the types of Stata and SPSS.

    Args:
        variable: The variable to convert.
        calendar: The output format's encoding of dates and times.
        losses: Receives a record of any information that is discarded.

    Returns:
        A copy with `stored_values` and `display_format` set for the output format.
    """
    name = variable.name
    cells = decode_dictionary(variable.values)
    data_type = cells.type
    display_format = ""
    if pa.types.is_temporal(data_type) and not pa.types.is_interval(data_type):
        if getattr(data_type, "tz", None):
            losses.record_loss("Timestamps were converted to UTC, without a time zone, in", name)
        if variable.value_labels:
            losses.record_loss("Value labels of dates and times were dropped from", name)
            tag_labels = {
                code: label
                for code, label in variable.value_labels.items()
                if isinstance(code, str)
            }
            variable = replace(variable, value_labels=tag_labels)
        if not pa.types.is_date(data_type) and _has_submillisecond_precision(cells):
            losses.record_loss("Times are accurate only to the millisecond in", name)
        cells, display_format = calendar.encode_column(cells)
    elif pa.types.is_boolean(data_type) or pa.types.is_null(data_type):
        cells = cells.cast(pa.int8())
    elif is_text(cells):
        cells = cast_to_text(cells)
    elif (numbers := _convert_to_exact_numbers(cells)) is not None:
        cells = numbers
        if variable.display_format.startswith(("%t", "%-t")):
            losses.record_loss("Stata time periods were written as plain numbers in", name)
    else:
        losses.record_loss("Values of unsupported types were converted to text in", name)
        cells = cast_to_text(cells)
    return replace(
        variable,
        stored_values=cells,
        display_format=display_format,
        storage_width=None,
        label_set="",
    )


def _has_submillisecond_precision(cells: pa.ChunkedArray) -> bool:
    ticks_per_millisecond = {"us": 10**3, "ns": 10**6}.get(cells.type.unit)
    if ticks_per_millisecond is None:
        return False
    return bool((cells.cast(pa.int64()).fill_null(0).to_numpy() % ticks_per_millisecond).any())


def _convert_to_exact_numbers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return `cells` as numbers with NaN as null, or None unless a double holds all exactly."""
    data_type = cells.type
    if pa.types.is_decimal(data_type):
        numbers = cells.cast(pa.string()).cast(pa.float64())
        pairs = zip(cells.drop_null().to_pylist(), numbers.drop_null().to_pylist(), strict=True)
        is_exact = data_type.precision <= 15 or all(
            original == Decimal(repr(number)) for original, number in pairs
        )
        return numbers if is_exact else None
    if pa.types.is_integer(data_type):
        return cells if get_max_magnitude(cells) < EXACT_INTEGER_LIMIT else None
    if not pa.types.is_floating(data_type):
        return None
    if data_type == pa.float16():
        cells = cells.cast(pa.float32())
    cells = pc.if_else(pc.is_nan(cells), None, cells)
    return cells if get_max_magnitude(cells) < _STATA_DOUBLE_LIMIT else None
