"""A small file of DTensor's, and changes to it."""

from shardbot.review.change.edits import Edits
from shardbot.trees.changes import Change
from shardbot_validator.protocol.checked_code import DTENSOR

PATH, OTHER = f"{DTENSOR}_api.py", f"{DTENSOR}_utils.py"
SOURCE = '''\
LIMIT = 3


def clip(x: int):
    """Within the limit."""
    if x > LIMIT:
        log(x)
        return LIMIT
    return x
'''


def edits(head, base=SOURCE, other=""):
    files = {
        PATH: head if isinstance(head, bytes) else head.encode(),
        **({OTHER: other.encode()} if other else {}),
    }
    return Edits(Change(base_commit="", head_commit="", base={PATH: base.encode()}, head=files, changed=tuple(files)))
