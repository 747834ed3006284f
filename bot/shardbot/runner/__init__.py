"""Runs a tree's code: the sandbox and its limits, the client of the validator, and the caches."""
