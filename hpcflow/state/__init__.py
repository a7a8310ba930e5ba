"""A run's state: the sum of its journal. Pure, and shared by the head and the views."""
