"""Views of a run for the terminal and the browser. They read the instance, and run no user code."""
