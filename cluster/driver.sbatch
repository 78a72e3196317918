#!/usr/bin/env bash
# Run nrsim's driver as a job, so that you can log out, or where compute nodes cannot reach the
# login node. With nrsim on your PATH, give it the arguments of `nrsim run`:
#
#     sbatch cluster/driver.sbatch paper-large --cluster cluster/slurm.toml
#
# Without --cluster, the study runs on this job's own cores:
#
#     sbatch --cpus-per-task=32 --mem=32G cluster/driver.sbatch paper-large
#
# Progress and the ssh line for the dashboard go to slurm-JOBID.out. Two minutes before the time
# limit the driver cancels its workers and stops; submit the same line again to resume.

#SBATCH --job-name=nrsim-driver
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=4G
#SBATCH --time=12:00:00
#SBATCH --signal=B:TERM@120

exec "${NRSIM:-nrsim}" run "$@"
