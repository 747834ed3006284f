"""Failures that the command line and the service treat differently."""


class UsageError(Exception):
    """The request is wrong. The message is one line that names the cause; the command exits 2."""


class Outage(OSError):
    """Something that we depend on did not answer. It is not the PR's doing, and trying again may help."""


class Cancelled(Exception):
    """The run was told to stop."""
