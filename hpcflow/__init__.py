"""hpcflow: workflows on a laptop or a cluster, with only a scheduler and a shared filesystem."""
