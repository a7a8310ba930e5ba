"""The steps front end: Python classes that create each other and pass promises."""
