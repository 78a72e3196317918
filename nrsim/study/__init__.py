"""The study file: its schema, expressions, sweeps, validation and plugins, and the bundled studies.

Nothing here reads a data file. `nrsim.preprocessing` applies a validated `Study` to data.
"""
