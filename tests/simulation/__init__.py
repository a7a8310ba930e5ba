"""Seeded schedules of faults for the real cores of the head and the runner.

Only their surroundings are imitated: the scheduler, the files, and the workers' processes.
"""
