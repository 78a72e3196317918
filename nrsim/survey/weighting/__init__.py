"""Weighting steps, one module for each kind, and the pipeline that applies them in order."""
