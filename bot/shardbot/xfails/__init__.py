"""Which of PyTorch's expected failures a change flips, and the patch that brings the lists up to date."""

from shardbot.xfails.compare import compare_xfails
from shardbot.xfails.entries import op_xfails
from shardbot.xfails.outcome import XfailOutcome
from shardbot.xfails.patch import apply_patch
from shardbot.xfails.ruleless import with_ruleless_checks

__all__ = ["XfailOutcome", "apply_patch", "compare_xfails", "op_xfails", "with_ruleless_checks"]
