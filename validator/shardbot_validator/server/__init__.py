"""The process that holds one tree: it imports torch once, and runs each task in a fork."""
