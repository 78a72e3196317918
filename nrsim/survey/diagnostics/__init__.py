"""Diagnostics of one real sample, which need no simulation."""
