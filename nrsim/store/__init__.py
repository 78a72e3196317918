"""The run directory: the on-disk record of a run, which can be read, resumed and extended.

    run.json              the manifest (`manifest`)
    population.parquet    a copy of the population's columns that the study reads (`population`)
    estimates/GROUP/      one parquet file for each batch of replications (`partition`)
    .driver-TOKEN/        the lease of each driver that is working on the run (`leases`)
    logs/

`RunDirectory.open` reads a run, and `initialize_run` creates one or prepares it for more work.
Files are replaced atomically and without locks, so several drivers may share a directory.
"""
