"""The first job: read the event, answer what needs no run, and pin the commits of what does."""

import tempfile
from pathlib import Path

from shardbot.actions.workflow import Plan, Workflow
from shardbot.gate.commands import Help, Mistake, Validate, Waive, parse_command
from shardbot.github.events import PullEvent, Request, read_event
from shardbot.github.mirror import Mirror
from shardbot.github.records import Pull
from shardbot.render import messages


def plan_run(workflow: Workflow, kind: str, payload: bytes) -> Plan | None:
    """None if nothing is to run."""
    event = read_event(kind.removesuffix("_target"), payload, name=workflow.settings.name)
    if not isinstance(event, PullEvent):
        return None
    pull = workflow.pull(event.subject)
    with tempfile.TemporaryDirectory() as folder:
        commits, touched = Mirror(Path(folder), workflow.client).pin(pull) if pull else (None, False)
    pinned = Plan(subject=event.subject, commits=commits) if commits else None
    if event.requests:
        plan = _follow_commands(workflow, event, pull, pinned)
    else:
        plan = _follow_push(workflow, event, pull, pinned, touched) if pull else None
    if plan and plan.command.reruns_gate:
        head = plan.commits.head
        workflow.show(workflow.settings.gate().validating(head), head=head, number=plan.number)
    return plan


def _follow_push(workflow: Workflow, event: PullEvent, pull: Pull, plan: Plan | None, touched: bool) -> Plan | None:
    gate, number = workflow.settings.gate(), pull.number if event.subject.isdecimal() else None
    if plan is None:
        outcome = gate.no_merge_base()
    elif not touched:
        outcome = gate.unrelated()
    elif pull.draft:
        outcome = gate.draft()
    elif number and not _may_run(workflow, pull):
        outcome = gate.waiting_for_maintainer()
    else:
        return plan
    held_by = workflow.blocked_below(pull)
    workflow.show(gate.held(held_by) if held_by else outcome, head=pull.head.sha, number=number)
    return None


def _may_run(workflow: Workflow, pull: Pull) -> bool:
    if workflow.settings.outsiders == "run" or (pull.author and workflow.client.can_write(pull.author)):
        return True
    return any(isinstance(command, Validate) for _, command in workflow.maintainers_commands(pull.number))


def _follow_commands(workflow: Workflow, event: PullEvent, pull: Pull | None, pinned: Plan | None) -> Plan | None:
    """The first command that needs a run gets it. A waiver needs one, since no report is kept to apply it to."""
    name, plan = workflow.settings.name, None
    for request in event.requests:
        command = parse_command(request.line)
        if isinstance(command, Help):
            text = messages.help_text(name)
        elif isinstance(command, Mistake):
            text = messages.mistake(command.problem, command.word, command.suggestion, name=name)
        elif refusal := _refusal(workflow, command, request, pull):
            text = refusal
        elif pinned is None:
            text = messages.cannot_run()
        elif plan is None:
            run = command if isinstance(command, Validate) else Validate()
            plan = pinned.model_copy(update={"command": run, "request": request})
            continue
        elif isinstance(command, Waive) and plan.command.reruns_gate:
            continue
        else:
            text = "One comment starts one run here. Put this command in a comment of its own."
        workflow.answer(request, text, number=int(event.subject))
    if plan and plan.request and plan.request.comment_id:
        workflow.client.react(plan.request.comment_id, "eyes")
    return plan


def _refusal(workflow: Workflow, command: Validate | Waive, request: Request, pull: Pull | None) -> str | None:
    if workflow.client.can_write(request.user):
        return None
    if isinstance(command, Waive):
        return messages.may_not_waive()
    is_author = pull is not None and request.user == pull.author
    if pull and is_author and _may_run(workflow, pull):
        return None
    return messages.may_not_run(is_author=is_author, name=workflow.settings.name)
