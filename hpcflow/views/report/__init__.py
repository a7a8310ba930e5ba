"""The pictures and pages that `graph` and `report` write."""
