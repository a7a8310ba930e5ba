"""Ways to look at a run. They only read the instance."""
