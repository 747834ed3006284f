"""A report as people read it: a PR comment, a terminal table, an HTML page."""
