"""Computing a run's batches of replications. This is the only package that uses dask.

`session.open_session` starts a `Backend`: the calling process, a LocalCluster, SLURM jobs, or an
existing dask cluster. `plan.WorkPlan` finds the batches that the run directory lacks, and each
batch is computed by a task that writes its own partition. Workers hold no results, so losing a
worker loses only its current batch.
"""
