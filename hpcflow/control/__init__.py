"""Starting, continuing and ending a run: joins a front end, a site and the head."""
