"""Date and time encodings of Stata, SPSS and SAS.

These programs store a temporal value as a number of units since an epoch. Only the variable's
display format says whether the number is a date, a timestamp or a time.
"""

import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

TemporalKind = Literal["date", "timestamp", "time"]

_MICROSECONDS_PER_SECOND = 10**6
_MICROSECONDS_PER_DAY = 86_400 * _MICROSECONDS_PER_SECOND
_NANOSECONDS_PER_TICK = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
# The years 1 to 9999, in microseconds since 1970.
_SUPPORTED_RANGE = (-719_162 * _MICROSECONDS_PER_DAY, 2_932_897 * _MICROSECONDS_PER_DAY)


class TemporalUnit(NamedTuple):
    """The storage of one kind of temporal value.

    Attributes:
        format_pattern: A regular expression for the display formats that denote this kind.
        microseconds: The length of one stored unit.
        output_format: The display format to write.
    """

    format_pattern: str
    microseconds: int
    output_format: str = ""


class Calendar(NamedTuple):
    """A program's epoch, as days before 1970-01-01, and its unit for each temporal kind."""

    days_to_1970: int
    units: dict[TemporalKind, TemporalUnit]

    def decode_column(self, stored_values: pa.ChunkedArray, display_format: str) -> pa.ChunkedArray:
        """Convert stored numbers to Arrow dates, timestamps, times or durations.

        `stored_values` is returned unchanged if `display_format` is not temporal, or if any value
        is outside the years 1 to 9999.
        """
        matching_kinds = [
            kind
            for kind, unit in self.units.items()
            if re.fullmatch(unit.format_pattern, display_format)
        ]
        if not matching_kinds:
            return stored_values
        kind = matching_kinds[0]
        unit_microseconds = self.units[kind].microseconds
        numbers = stored_values.cast(pa.float64()).fill_null(0).to_numpy()
        lower, upper = (bound / unit_microseconds for bound in _SUPPORTED_RANGE)
        offset = self._get_epoch_offset(kind)
        if not ((numbers - offset >= lower) & (numbers - offset < upper)).all():
            return stored_values

        whole_units = np.floor(numbers)
        microseconds = (whole_units.astype(np.int64) - offset) * unit_microseconds
        microseconds += np.round((numbers - whole_units) * unit_microseconds).astype(np.int64)
        is_null = stored_values.is_null().to_numpy()
        cells = pa.chunked_array([pa.array(microseconds, mask=is_null)])
        if kind == "time":
            is_time_of_day = ((microseconds >= 0) & (microseconds < _MICROSECONDS_PER_DAY)).all()
            return cells.cast(pa.time64("us") if is_time_of_day else pa.duration("us"))
        cells = cells.cast(pa.timestamp("us"))
        if kind == "date" and not (microseconds % _MICROSECONDS_PER_DAY).any():
            return cells.cast(pa.date32())
        return cells

    def encode_column(self, cells: pa.ChunkedArray) -> tuple[pa.ChunkedArray, str]:
        """Return the numbers and the display format that store the temporal array `cells`."""
        kind: TemporalKind = "timestamp" if pa.types.is_timestamp(cells.type) else "time"
        if pa.types.is_date(cells.type):
            kind = "date"
            cells = cells.cast(pa.date32())
        tick_nanoseconds = _NANOSECONDS_PER_TICK.get(
            getattr(cells.type, "unit", ""), _MICROSECONDS_PER_DAY * 1000
        )
        ticks = cells.cast(f"int{cells.type.bit_width}").fill_null(0).to_numpy().astype(np.int64)
        unit = self.units[kind]
        unit_nanoseconds = unit.microseconds * 1000
        # Divide as integers first, because nanosecond ticks exceed the precision of float64.
        ticks_per_unit = max(unit_nanoseconds // tick_nanoseconds, 1)
        quotient, remainder = np.divmod(ticks, ticks_per_unit)
        units_per_tick = max(tick_nanoseconds / unit_nanoseconds, 1.0)
        whole_units = quotient * units_per_tick + self._get_epoch_offset(kind)
        numbers = pa.array(
            whole_units + remainder / ticks_per_unit, mask=cells.is_null().to_numpy()
        )
        return pa.chunked_array([numbers]), unit.output_format

    def _get_epoch_offset(self, kind: TemporalKind) -> int:
        """Return the stored number that represents 1970-01-01, or 0 for a time."""
        if kind == "time":
            return 0
        return self.days_to_1970 * _MICROSECONDS_PER_DAY // self.units[kind].microseconds


# Stata's %tC (with leap seconds), %tm and %tq have no Arrow equivalent, and stay numeric.
STATA_CALENDAR = Calendar(
    days_to_1970=3653,
    units={
        "time": TemporalUnit(r"%-?tc[Hh]{1,2}:MM(:SS(\.s+)?)?", 1000, "%tcHH:MM:SS"),
        "timestamp": TemporalUnit(r"%-?tc.*", 1000, "%tc"),
        "date": TemporalUnit(r"%-?t?d.*", _MICROSECONDS_PER_DAY, "%td"),
    },
)
SPSS_CALENDAR = Calendar(
    days_to_1970=141_428,
    units={
        "time": TemporalUnit(r"[DM]?TIME[\d.]*", _MICROSECONDS_PER_SECOND, "TIME8"),
        "timestamp": TemporalUnit(
            r"(DATETIME|YMDHMS)[\d.]*", _MICROSECONDS_PER_SECOND, "DATETIME20"
        ),
        "date": TemporalUnit(
            r"([AEJS]?DATE|QYR|MOYR|WKYR)[\d.]*", _MICROSECONDS_PER_SECOND, "DATE11"
        ),
    },
)
SAS_CALENDAR = Calendar(
    days_to_1970=3653,
    units={
        "time": TemporalUnit(
            r"(TIME(AMPM)?|HHMM|TOD|(IS|E|B)8601TM)[\d.]*", _MICROSECONDS_PER_SECOND
        ),
        "timestamp": TemporalUnit(
            r"(DATETIME|DATEAMPM|DTDATE|MDYAMPM|(IS|E|B)8601D[TN])[\d.]*", _MICROSECONDS_PER_SECOND
        ),
        "date": TemporalUnit(
            r"(DATE|(WEEK|WORD)DAT[EX]|MONYY|(MMDDYY|DDMMYY|YYMMDD)[BCDNPS]?|(IS|E|B)8601DA)[\d.]*",
            _MICROSECONDS_PER_DAY,
        ),
    },
)
