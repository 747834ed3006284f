"""What a review runs on: commits read from git, laid over a built torch."""
