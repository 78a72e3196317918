"""Tests of the base utilities."""
