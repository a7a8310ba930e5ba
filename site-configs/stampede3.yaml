# TACC Stampede3. This file has NOT been run there: prove it with `hpcflow doctor`.
# Checked against these pages as of August 2026:
#   https://docs.tacc.utexas.edu/hpc/stampede3/  (nodes, queues, sbatch options, accounting)
#   https://docs.tacc.utexas.edu/basics/conduct/  (polling)
#   https://docs.tacc.utexas.edu/aiml/containers/
#
# Run from $SCRATCH, on a login node: compute nodes cannot submit jobs. Each job is charged
# 15 minutes at least. With several projects, name one in ~/.config/hpcflow/sites/stampede3.yaml:
#   extends: stampede3
#   account: TG-ABC123
description: TACC Stampede3 (not run there)
backend: slurm

sbatch:  # these are rejected
  mem: false
  gres: false

setup:
  - module load tacc-apptainer

launch:
  mpi: ibrun
  container: apptainer

timing:
  poll: 3m
  soonest_poll: 1m
  idle: 2m  # a warm node is cheaper than the minimum charge of a new job

# Memory is below the hardware's figure, to leave room for the system.
partitions:
  skx:
    nodes: {cores: 48, memory: 180G, gpus: 0}
    whole_nodes: true
    default_time: 2h
    max_time: 48h
    max_nodes: 256
    submitted_jobs: 60
    spread: 4  # a user may have 256 nodes in all
  icx:
    nodes: {cores: 80, memory: 240G, gpus: 0}
    whole_nodes: true
    default_time: 2h
    max_time: 48h
    max_nodes: 32
    submitted_jobs: 20
    spread: 4
  spr:
    nodes: {cores: 112, memory: 120G, gpus: 0}
    whole_nodes: true
    default_time: 2h
    max_time: 48h
    max_nodes: 32
    submitted_jobs: 36
    spread: 2
  nvdimm:
    nodes: {cores: 80, memory: 3800G, gpus: 0}
    whole_nodes: true
    default_time: 2h
    max_time: 48h
    max_nodes: 1
    submitted_jobs: 4
  h100:
    nodes: {cores: 96, memory: 960G, gpus: 4}
    whole_nodes: true
    default_time: 2h
    max_time: 48h
    max_nodes: 4
    submitted_jobs: 4
    spread: 2
  pvc:
    automatic: false  # Intel's GPUs, which a CUDA program cannot use
    nodes: {cores: 96, memory: 960G, gpus: 4}
    whole_nodes: true
    default_time: 2h
    max_time: 48h
    max_nodes: 4
    submitted_jobs: 4
    spread: 2
  skx-dev:
    automatic: false
    nodes: {cores: 48, memory: 180G, gpus: 0}
    whole_nodes: true
    max_time: 2h
    max_nodes: 16
    submitted_jobs: 4
    spread: 4
