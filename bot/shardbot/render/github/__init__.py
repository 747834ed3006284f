"""The comment, the check and the bot's replies."""
