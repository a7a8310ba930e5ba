"""The head: a pure core that decides (`core`), and a thin loop that does its I/O (`loop`)."""
