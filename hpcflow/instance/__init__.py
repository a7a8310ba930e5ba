"""The directory of one run, and its formats."""
