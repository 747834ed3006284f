# Copy to .github/workflows/shardbot-retarget.yml, beside shardbot.yml. It judges a PR again when its base is changed.
#
# It is a workflow of its own because the event also comes for every edit of a description, and PyTorch's merge bot
# reads only a workflow's newest run. In shardbot.yml, each edit would hide the review that is under way.
name: shardbot retarget

on: # zizmor: ignore[dangerous-triggers]
  pull_request_target:
    types: [edited]

permissions: {}

jobs:
  retarget:
    if: github.event.changes.base
    permissions:
      checks: write
      contents: read
      pull-requests: write
      statuses: write
    uses: ./.github/workflows/shardbot.yml # zizmor: ignore[self-repository]
