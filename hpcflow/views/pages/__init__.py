"""Pictures and pages: the graph and the report."""
