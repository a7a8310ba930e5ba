# OLCF Frontier. This file has NOT been run there: prove it with `hpcflow doctor`.
# Checked against the Frontier User Guide as of July 2026 (Scheduling Policy, Compute Nodes):
#   https://docs.olcf.ornl.gov/systems/frontier_user_guide.html
#   https://docs.olcf.ornl.gov/software/containers_on_frontier.html
#
# Run from /lustre/orion. Name your project in ~/.config/hpcflow/sites/frontier.yaml:
#   extends: frontier
#   account: abc123
description: OLCF Frontier (not run there)
backend: slurm

limits:
  submitted_jobs: 100  # over all partitions

sbatch:
  mem: false
  gres: false  # a job has all of its nodes' GPUs

launch:
  mpi: srun
  container: apptainer

partitions:
  batch:
    # 8 of the 64 cores are kept for the system. Each of the four MI250X counts as two GPUs.
    nodes: &node {cores: 56, memory: 500G, gpus: 8}
    whole_nodes: true
    max_time: 2h
    # Only four of a user's jobs are eligible to start at a time, so few wide jobs do better than many.
    submitted_jobs: 8
    spread: 64
  extended:
    nodes: *node
    whole_nodes: true
    default_time: 2h
    max_time: 24h
    max_nodes: 64
    submitted_jobs: 2  # one runs, and one may wait
    spread: 64
  # Larger MPI tasks may run for longer.
  batch-92:
    partition: batch
    nodes: *node
    whole_nodes: true
    min_nodes: 92
    max_time: 6h
  batch-184:
    partition: batch
    nodes: *node
    whole_nodes: true
    min_nodes: 184
    max_time: 12h

profiles:
  debug: {partition: batch, qos: debug, submitted_jobs: 1}  # not for production work
