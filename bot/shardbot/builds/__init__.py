"""The right torch for each PR: the installed one, the nearest nightly, or two that the operator's command builds.

The coordinator, which can reach the repository, chooses; a worker, which shares only the settings, provides:

    choice = choose.choose_build(settings, change, merge_base=..., clone_url=..., git_env=..., cache=...)
    report = review.diff_on_build(choice, settings, change, options, host)

`BuildChoice` is a pydantic model, so it travels as JSON. `choose_build` raises `NoBuildFits`, whose message is the
reason for "Not validated". `diff_on_build` is `diff_change` on that build, with a note that names it. Both raise
`OSError` for what may pass, such as an index that is down.
"""
