"""Variance estimation: influence functions, Taylor linearization and replication.

`influence` is imported by the models and the weighting steps. The other modules import those.
"""
