"""Reduce a run's stored estimates to performance measures, rankings and a choice of method.

`summary.summarize_run` streams the estimates through accumulators and returns a `RunSummary`.
`verdict.choose_method` compares its methods with the baseline. `nrsim.reporting` presents both.

Terms used throughout this package and `nrsim.reporting`:

- A *replication* is one Monte Carlo sample, and *MCSE* is the Monte Carlo standard error.
- A *cell* is one (method, estimand) pair. The manifest lists the estimands as `targets`.
- The *baseline* is the method that the study file names as `reference`.
- A *benchmark* is a method that no survey could use: the full sample, or the true propensities.
- A method is *unreliable* for an estimand if it failed in too many replications to be ranked.
"""
