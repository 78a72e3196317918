"""The `weight` command: apply a study's method to a real sample, and report on the weights."""
