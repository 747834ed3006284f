"""What to run: calls, their variations, placements and hostile splits."""
