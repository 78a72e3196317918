"""Tests of the maintenance scripts."""
