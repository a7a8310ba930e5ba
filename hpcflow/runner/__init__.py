"""Doing: the small process inside a job, and its workers."""
