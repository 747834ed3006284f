"""Which subjects to run for a change, and how strongly each is tied to it."""
