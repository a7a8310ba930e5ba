# NERSC Perlmutter. This file has NOT been run there: prove it with `hpcflow doctor`.
# Checked against undated copies of the openings of these pages:
#   https://docs.nersc.gov/jobs/policy/  (queues are chosen by QoS; with none, a job lands in debug)
#   https://docs.nersc.gov/systems/perlmutter/architecture/  (nodes)
#   https://docs.nersc.gov/development/containers/
# The copies lack the table of limits. So compare each line marked "unchecked" with the first page.
#
# Run from $SCRATCH. To charge another project than your default, write ~/.config/hpcflow/sites/perlmutter.yaml:
#   extends: perlmutter
#   account: m1234
description: NERSC Perlmutter (not run there)
backend: slurm
qos: regular

sbatch:
  partition: false  # the QoS and the constraint choose it
  gres: {rename: gpus-per-node}

launch:
  mpi: srun
  container: "shifter --image={image}"
  pull: "shifterimg pull {image}"

# Memory is below the hardware's figure, to leave room for the system.
partitions:
  cpu:
    constraint: cpu
    nodes: {cores: 128, memory: 470G, gpus: 0}
    whole_nodes: true
    default_time: 2h
    max_time: 48h  # unchecked
    spread: 16
    sbatch: {mem: false}
  gpu:
    constraint: gpu
    nodes: {cores: 64, memory: 220G, gpus: 4}
    whole_nodes: true
    default_time: 2h
    max_time: 48h  # unchecked
    spread: 16
    sbatch: {mem: false}
  # Charged by the core, so cheaper for a few small tasks. To make it the usual one: `partition: shared`.
  shared:
    automatic: false
    qos: shared
    constraint: cpu
    nodes: {cores: 64, memory: 235G, gpus: 0}  # half a node; unchecked
    whole_nodes: false
    default_time: 2h
    max_time: 48h  # unchecked
    max_nodes: 1

profiles:
  debug: {qos: debug, max_time: 30m, max_nodes: 8, spread: 4, submitted_jobs: 2}  # unchecked
