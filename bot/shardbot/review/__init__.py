"""From pinned commits to a report: trees, affected ops, base against head, the verdict."""
