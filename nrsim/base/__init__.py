"""Utilities that every other package may import: errors, settings, random streams and array types.

This file imports nothing, so that the command line can start without numpy or pydantic.
"""
