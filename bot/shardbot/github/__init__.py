"""All that knows GitHub: its deliveries, its API, commands in comments, and the check. None of it needs a database."""
