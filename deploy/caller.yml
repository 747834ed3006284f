# Copy to .github/workflows/shardbot.yml in the repository to be checked. Put where you keep shardbot in place of OWNER,
# and one of its commits in place of the zeros, in both places.
name: shardbot

# A fork cannot edit a pull_request_target workflow, and only a job with no secret and a read-only token runs its code.
# On a public repository this event is off until an Actions policy allows it: see docs/install.md.
on: # zizmor: ignore[dangerous-triggers]
  pull_request_target:
    types: [opened, synchronize, reopened, ready_for_review, converted_to_draft, closed]
  issue_comment:
    types: [created, deleted]
  merge_group:
  workflow_call: # From caller-retarget.yml.

permissions: {}

jobs:
  dtensor:
    permissions:
      checks: write
      contents: read
      pull-requests: write
      statuses: write
    uses: OWNER/shardbot/.github/workflows/review.yml@0000000000000000000000000000000000000000
    with:
      package: git+https://github.com/OWNER/shardbot@0000000000000000000000000000000000000000
      runner: ubuntu-latest # Or the label of a GPU runner, with a CUDA index below.
      settings: |
        mode = "advisory"
        build.source = "nightly"
        build.index_url = "https://download.pytorch.org/whl/nightly/cpu"
