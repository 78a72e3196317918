"""Readers that extract a `RawTable` from delimited text, Excel workbooks and typed formats."""
