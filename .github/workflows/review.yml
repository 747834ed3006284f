# shardbot with no server. deploy/caller.yml is the workflow that calls this one; docs/install.md explains both.
#
# PyTorch's merge bot stops on any job that failed or was cancelled. So no job is cancelled by another, every step may
# fail, and the steps' time limits add up to less than the job's. Only in blocking mode does a job's last step fail it.
name: Review

on:
  workflow_call:
    inputs:
      package:
        description: What pip installs shardbot from, such as git+https://github.com/OWNER/shardbot@COMMIT.
        type: string
        required: true
      runner:
        description: The label of the runner that runs PR code. It needs bubblewrap, and a GPU to check CUDA.
        type: string
        default: ubuntu-latest
      settings:
        description: The text of a shardbot.toml.
        type: string
        default: ""

env:
  PACKAGE: ${{ inputs.package }}
  SETTINGS: ${{ inputs.settings }}

jobs:
  plan:
    if: >-
      (github.event_name != 'issue_comment'
        || (github.event.issue.pull_request
          && ((github.event.action == 'created' && contains(github.event.comment.body, '@shardbot'))
            || (github.event.action == 'deleted' && startsWith(github.event.comment.body, '<!-- shardbot -->')))))
      && (github.event.action != 'edited' || github.event.changes.base)
      && (github.event.action != 'closed' || startsWith(github.event.pull_request.base.ref, 'gh/'))
    runs-on: ubuntu-latest
    timeout-minutes: 35
    permissions:
      checks: write
      contents: read
      pull-requests: write
      statuses: write
    outputs:
      plan: ${{ steps.work.outputs.plan }}
    steps:
      - uses: actions/setup-python@v6
        continue-on-error: true
        timeout-minutes: 5
        with:
          python-version: "3.12"
      - name: Install
        continue-on-error: true
        timeout-minutes: 10
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$PACKAGE"
      - name: Plan
        id: work
        continue-on-error: true
        timeout-minutes: 15
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: |
          printf '%s' "$SETTINGS" > shardbot.toml
          shardbot actions plan
      - name: In blocking mode, our own failure is no pass
        if: steps.work.outcome != 'success'
        timeout-minutes: 1
        run: |
          if grep -Eiq '^[^#=]*mode[^#=]*=[^#]*blocking' <<<"$SETTINGS"; then exit 1; fi

  # The one job that runs PR code: never checked out, only laid over torch inside the sandbox. It has no secret, and
  # its token can only read. It stops by itself once the PR has a newer commit.
  review:
    needs: plan
    if: needs.plan.outputs.plan
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    permissions:
      contents: read
      pull-requests: read
    steps:
      - uses: actions/setup-python@v6
        continue-on-error: true
        timeout-minutes: 5
        with:
          python-version: "3.12"
      - name: Allow bubblewrap
        if: runner.environment == 'github-hosted'
        continue-on-error: true
        timeout-minutes: 5
        run: |
          sudo apt-get update && sudo apt-get install -y bubblewrap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install
        continue-on-error: true
        timeout-minutes: 20
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "$PACKAGE"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Review
        continue-on-error: true
        timeout-minutes: 130
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PLAN: ${{ needs.plan.outputs.plan }}
        run: |
          printf '%s' "$SETTINGS" > shardbot.toml
          shardbot actions review "$RUNNER_TEMP/report"
      - uses: actions/upload-artifact@v6
        if: always()
        continue-on-error: true
        timeout-minutes: 10
        with:
          name: shardbot-report
          path: ${{ runner.temp }}/report
          overwrite: true

  publish:
    needs: [plan, review]
    if: always() && needs.plan.outputs.plan
    runs-on: ubuntu-latest
    timeout-minutes: 40
    permissions:
      checks: write
      contents: read
      pull-requests: write
      statuses: write
    steps:
      - uses: actions/setup-python@v6
        continue-on-error: true
        timeout-minutes: 5
        with:
          python-version: "3.12"
      - name: Install
        continue-on-error: true
        timeout-minutes: 10
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$PACKAGE"
      - uses: actions/download-artifact@v7
        continue-on-error: true
        timeout-minutes: 5
        with:
          name: shardbot-report
          path: ${{ runner.temp }}/report
      - name: Publish
        id: work
        continue-on-error: true
        timeout-minutes: 15
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PLAN: ${{ needs.plan.outputs.plan }}
        run: |
          printf '%s' "$SETTINGS" > shardbot.toml
          shardbot actions publish "$RUNNER_TEMP/report"
      - name: In blocking mode, our own failure is no pass
        if: steps.work.outcome != 'success'
        timeout-minutes: 1
        run: |
          if grep -Eiq '^[^#=]*mode[^#=]*=[^#]*blocking' <<<"$SETTINGS"; then exit 1; fi
