"""The columns of the estimates table, which a simulation produces and a run directory stores.

A replication has one row for every method and estimand, whether or not the method failed. Each
column of a table of whole replications therefore reshapes to (replications, methods, estimands).
"""

import pyarrow as pa

# The columns that identify a row. `replicate` is the index of the Monte Carlo replication.
KEY_COLUMNS = ("scenario", "replicate", "method", "outcome", "estimand", "domain")

# The counts that weighting steps report, each with its value for a method that has no such step.
COUNT_COLUMN_DEFAULTS = {
    "classes": None,  # weighting classes after merging
    "merged_classes": 0,  # weighting classes and raking categories with no respondents
    "floored": 0,  # respondents whose propensity was raised to the floor
    "trimmed": 0,  # respondents whose weight was capped
}

# The column for the fraction of the total weight that steps moved, by diagnostic name.
SHARE_COLUMNS = {name: f"{name}_share" for name in ("merged", "floored", "trimmed")}

# Each control variate has mean 0, and is null where it would add nothing to the earlier ones.
CONTROL_VARIATE_COLUMNS = tuple(f"control_{number}" for number in range(1, 13))
# The number of leading control variates whose variance is exactly 1.
EXACT_CONTROLS_COLUMN = "exact_controls"

ESTIMATE_SCHEMA = pa.schema(
    [
        ("scenario", pa.string()),
        ("replicate", pa.int64()),
        ("method", pa.string()),
        ("outcome", pa.string()),
        ("estimand", pa.string()),
        ("domain", pa.string()),
        ("estimate", pa.float64()),  # null exactly where `error` is not
        ("error", pa.string()),
        ("standard_error", pa.float64()),  # by Taylor linearization
        ("degrees_of_freedom", pa.int64()),  # of the t interval
        ("sample_size", pa.int64()),
        ("respondents", pa.int64()),
        ("design_effect", pa.float64()),  # Kish's, of the final weights
        ("largest_factor", pa.float64()),  # the maximum of final weight / base weight
        *((name, pa.int64()) for name in COUNT_COLUMN_DEFAULTS),
        ("replicate_standard_error", pa.float64()),  # null unless the method has `replicates`
        ("replicate_degrees_of_freedom", pa.int64()),
        *((name, pa.float64()) for name in SHARE_COLUMNS.values()),
        *((name, pa.float32()) for name in CONTROL_VARIATE_COLUMNS),
        (EXACT_CONTROLS_COLUMN, pa.int8()),
    ]
)

# The columns that format 2 added. They are null in the rows of older partitions that lack them.
FORMAT_2_COLUMNS = tuple(
    ESTIMATE_SCHEMA.names[ESTIMATE_SCHEMA.names.index("replicate_standard_error") :]
)
