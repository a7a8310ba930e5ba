"""From a package on disk to groups of tasks."""
