"""A run's state, as the sum of its journal. The head and the views share it."""
