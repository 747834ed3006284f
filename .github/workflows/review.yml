# shardbot with no server. deploy/caller.yml is the workflow that calls this one; docs/install.md explains both.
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

permissions: {}

env:
  PACKAGE: ${{ inputs.package }}
  SETTINGS: ${{ inputs.settings }}

jobs:
  plan:
    if: >-
      (github.event_name != 'issue_comment'
        || (github.event.issue.pull_request && contains(github.event.comment.body, '@shardbot')))
      && (github.event.action != 'edited' || github.event.changes.base)
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      checks: write
      contents: read
      pull-requests: write
    outputs:
      plan: ${{ steps.plan.outputs.plan }}
      group: ${{ steps.plan.outputs.group }}
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$PACKAGE"
      - name: Plan
        id: plan
        env:
          GITHUB_TOKEN: ${{ github.token }}
        run: |
          printf '%s' "$SETTINGS" > shardbot.toml
          shardbot actions plan

  # The one job that runs PR code: never checked out, only laid over torch inside the sandbox. It has no secret, and
  # its token can only read. Its steps may fail without failing it, because merge bots stop on any red job.
  review:
    needs: plan
    if: needs.plan.outputs.plan
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 150
    permissions:
      contents: read
    concurrency:
      group: shardbot-${{ needs.plan.outputs.group }}
      cancel-in-progress: true
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Allow bubblewrap
        if: runner.environment == 'github-hosted'
        continue-on-error: true
        run: |
          sudo apt-get update && sudo apt-get install -y bubblewrap
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - name: Install
        continue-on-error: true
        run: |
          python -m venv "$RUNNER_TEMP/venv"
          "$RUNNER_TEMP/venv/bin/pip" install "$PACKAGE"
          echo "$RUNNER_TEMP/venv/bin" >> "$GITHUB_PATH"
      - name: Review
        continue-on-error: true
        timeout-minutes: 120
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PLAN: ${{ needs.plan.outputs.plan }}
        run: |
          printf '%s' "$SETTINGS" > shardbot.toml
          shardbot actions review "$RUNNER_TEMP/report"
      - uses: actions/upload-artifact@v6
        with:
          name: shardbot-report
          path: ${{ runner.temp }}/report
          overwrite: true

  publish:
    needs: [plan, review]
    if: always() && needs.plan.outputs.plan
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      checks: write
      contents: read
      pull-requests: write
    steps:
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          pip install torch --index-url https://download.pytorch.org/whl/cpu
          pip install "$PACKAGE"
      - uses: actions/download-artifact@v7
        continue-on-error: true
        with:
          name: shardbot-report
          path: ${{ runner.temp }}/report
      - name: Publish
        env:
          GITHUB_TOKEN: ${{ github.token }}
          PLAN: ${{ needs.plan.outputs.plan }}
        run: |
          printf '%s' "$SETTINGS" > shardbot.toml
          shardbot actions publish "$RUNNER_TEMP/report"
