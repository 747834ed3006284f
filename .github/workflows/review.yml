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

# plan runs for every event about a PR. The merge bot reads only a workflow's newest run, so one that did nothing
# would hide a failed one.
jobs:
  plan:
    if: >-
      (github.event_name != 'issue_comment'
        || (github.event.issue.pull_request
          && ((github.event.action == 'created' && contains(github.event.comment.body, '@shardbot'))
            || (github.event.action == 'deleted' && startsWith(github.event.comment.body, '<!-- shardbot -->')))))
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
          pip install --no-deps "$PACKAGE"
          python -m shardbot.actions.requirements > requirements.txt
          pip install -r requirements.txt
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
        env:
          GH_TOKEN: ${{ github.token }}
          HEAD: ${{ github.event.pull_request.head.sha || github.event.merge_group.head_sha }}
        run: |
          grep -Eiq '^[^#=]*mode[^#=]*=[^#]*blocking' <<<"$SETTINGS" || exit 0
          name=$(sed -nE 's/^\s*(shardbot_)?name\s*=\W*([A-Za-z0-9_-]+).*/\2/Ip' <<<"$SETTINGS")
          [[ -z $HEAD ]] || gh api --silent "repos/$GITHUB_REPOSITORY/statuses/$HEAD" -f state=failure \
            -f context="${name:-shardbot} / may merge" -f description="The job $GITHUB_JOB failed: re-run it"
          exit 1

  # The one job that runs PR code: never checked out, only laid over torch inside the sandbox. It has no secret, and
  # its token can only read. It stops by itself once the PR has a newer commit.
  review:
    needs: plan
    if: needs.plan.outputs.plan
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 180
    permissions:
      checks: read
      contents: read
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
          pip install --no-deps "$PACKAGE"
          python -m shardbot.actions.requirements > requirements.txt
          pip install -r requirements.txt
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
        env:
          GH_TOKEN: ${{ github.token }}
          HEAD: ${{ fromJSON(needs.plan.outputs.plan).commits.head }}
        run: |
          grep -Eiq '^[^#=]*mode[^#=]*=[^#]*blocking' <<<"$SETTINGS" || exit 0
          name=$(sed -nE 's/^\s*(shardbot_)?name\s*=\W*([A-Za-z0-9_-]+).*/\2/Ip' <<<"$SETTINGS")
          [[ -z $HEAD ]] || gh api --silent "repos/$GITHUB_REPOSITORY/statuses/$HEAD" -f state=failure \
            -f context="${name:-shardbot} / may merge" -f description="The job $GITHUB_JOB failed: re-run it"
          exit 1
