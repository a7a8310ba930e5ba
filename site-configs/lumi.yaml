# LUMI. This file has NOT been run there: prove it with `hpcflow doctor`.
# Checked against these pages as of October 2024:
#   https://docs.lumi-supercomputer.eu/runjobs/scheduled-jobs/partitions/
#   https://docs.lumi-supercomputer.eu/runjobs/scheduled-jobs/batch-job/
#   https://docs.lumi-supercomputer.eu/runjobs/scheduled-jobs/lumic-job/  (and lumig-job, container-jobs)
#
# Run from /scratch. Every job needs an account, so export SBATCH_ACCOUNT, or write
# ~/.config/hpcflow/sites/lumi.yaml:
#   extends: lumi
#   account: project_465000000
#   partition: standard   # for more than 200 small tasks at a time: fills whole nodes
description: LUMI (not run there)
backend: slurm

sbatch:
  gres: {rename: gpus-per-node}

launch:
  mpi: srun
  container: singularity

timing:
  refusals: 1m  # a missing or spent account is refused as "too many jobs"

# The partitions that charge for what a job uses come before those that charge for whole nodes.
partitions:
  small:
    nodes:
      - &cpu {cores: 128, memory: 224G, gpus: 0}
      - {cores: 128, memory: 480G, gpus: 0}
      - {cores: 128, memory: 992G, gpus: 0}
    whole_nodes: false
    default_memory: 1750M
    ask_memory: true
    default_time: 2h
    max_time: 3-00:00:00
    max_nodes: 4
    submitted_jobs: 220
  standard:
    nodes: *cpu
    whole_nodes: true
    default_time: 2h
    max_time: 2-00:00:00
    max_nodes: 512
    submitted_jobs: 120
  largemem:
    nodes: {cores: 128, memory: 3900G, gpus: 0}
    whole_nodes: false
    default_time: 2h
    max_time: 1-00:00:00
    max_nodes: 1
    submitted_jobs: 30
  small-g:
    # 8 of the 64 cores are kept for the system. Each of the four MI250X counts as two GPUs.
    nodes: &gpu {cores: 56, memory: 480G, gpus: 8}
    whole_nodes: false
    default_time: 2h
    max_time: 3-00:00:00
    max_nodes: 4
    submitted_jobs: 210
  standard-g:
    nodes: *gpu
    whole_nodes: true
    default_time: 2h
    max_time: 2-00:00:00
    max_nodes: 1024
    submitted_jobs: 210
  debug:
    automatic: false
    nodes: *cpu
    max_time: 30m
    max_nodes: 4
    submitted_jobs: 2
  dev-g:
    automatic: false
    nodes: *gpu
    max_time: 3h
    submitted_jobs: 2
