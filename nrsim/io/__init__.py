"""File input and output: table readers and writers, atomic writes, and file permissions.

A data file is read in one of two ways. `reading` parses the columns that an analysis needs into
numbers and categories. `source_table` keeps every column and its metadata unchanged, so that
`writing` can write the table back with weights appended. This package does not depend on studies.
"""
