"""Deciding: a pure core, and the thin loop that does its I/O."""
