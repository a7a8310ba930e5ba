"""Reading YAML files so that every mistake can be reported with its file and line."""
