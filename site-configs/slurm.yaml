# Any Slurm cluster. Partitions, node sizes and limits are asked of the cluster at each run.
# For a file of your own, run `hpcflow site init`, or begin it with `extends: slurm`.
description: Any Slurm cluster
backend: slurm
