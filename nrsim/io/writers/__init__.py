"""Writers that save a `SourceTable` with appended columns as CSV, parquet, Stata or SPSS.

Each format's module defines `check_table(table, new_names)`, which raises `InputError` if the
format cannot store the table, and `write_table(table, new_names, new_values, path, losses)`.
`new_values` has shape (new columns, rows), and `losses` collects what the conversion discards.
"""
