"""Monte Carlo simulation: scenarios, replications, control variates and fingerprints.

`builder` turns a study and its population into a `batches.Simulation`, whose `run_batch` is the
pure function that workers call. This package knows nothing of run directories or dask.
"""
