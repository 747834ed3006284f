"""The GitHub App that the bot needs, with the least permissions."""

from typing import Any

PERMISSIONS = {"checks": "write", "pull_requests": "write", "issues": "read", "contents": "read", "metadata": "read"}
EVENTS = ("pull_request", "issue_comment")  # The Re-run button's events come with the checks permission.


def manifest(name: str, public_url: str, *, merge_queue: bool = False) -> dict[str, Any]:
    return {
        "name": name,
        "description": "Checks what a pull request changes in DTensor.",
        "url": public_url,
        "hook_attributes": {"url": f"{public_url}/webhook"},
        "public": False,
        "default_permissions": PERMISSIONS | ({"merge_queues": "read"} if merge_queue else {}),
        "default_events": [*EVENTS, *(["merge_group"] if merge_queue else [])],
    }
