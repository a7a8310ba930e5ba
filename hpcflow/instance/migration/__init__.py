"""Reading an instance of format 1 as format 2. Other code only tells when to call this package.

Nothing is rewritten on disk, so views work on a read-only copy, and beside a head of an older release.
"""
