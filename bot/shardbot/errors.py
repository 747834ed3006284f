"""Failures that the command line and the service treat differently."""


class UsageError(Exception):
    """The request is wrong. The message is one line that names the cause; the command exits 2."""


class Cancelled(Exception):
    """The run was told to stop."""
