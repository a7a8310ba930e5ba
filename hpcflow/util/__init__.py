"""Small helpers that know nothing of workflows."""
