"""Reading an instance of format 1 as format 2. What format 1 did differently is all in this package.

Nothing is rewritten on disk, so views work on a read-only copy, and beside a head of an older release.
"""
