"""The implementation of each command: `run`, `check`, `replay`, `weight` and `init`.

A command connects the lower packages to one another. `nrsim.api` gives it its public signature.
"""
