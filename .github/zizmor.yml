rules:
  unpinned-uses:
    config:
      policies:
        # GitHub's own actions go by tag. Any other must name a commit.
        actions/*: ref-pin
