"""Runs inside one torch tree. Needs torch and its test helpers, and nothing of the bot."""
