"""Timings of nrsim and of alternative implementations. `make bench` runs them all."""
