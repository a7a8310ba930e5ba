"""The `hpcflow` command."""
