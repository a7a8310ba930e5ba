# The cluster that tools/slurm-cluster starts on one machine:
#   eval "$(tools/slurm-cluster up /tmp/cluster)"
description: The cluster of tools/slurm-cluster
backend: slurm
partition: batch

# Nobody shares this scheduler, and all its nodes have one disk.
timing:
  poll: 5s
  soonest_poll: 1s
  grace: 2s
  heartbeat: 2s
