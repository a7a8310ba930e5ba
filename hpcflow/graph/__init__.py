"""The model that every front end builds and the engine runs."""
