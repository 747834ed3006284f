"""The first job: read the event, answer what needs no review, and say which reviews are to run on which commits."""

from collections.abc import Sequence
from dataclasses import replace

from shardbot.actions.stored import CommentData, with_data
from shardbot.actions.update import Snapshot, read_pull, update, update_stack_above
from shardbot.actions.workflow import AssignedReview, Assignment, Workflow, outlasting_github
from shardbot.gate import decision as gate
from shardbot.gate.commands import Help, Mistake, Request, Validate
from shardbot.gate.decision import PullState
from shardbot.gate.waivers import Waiver
from shardbot.github import replies
from shardbot.github.events import PullEvent, read_event
from shardbot.github.records import Pull
from shardbot.render.github import messages


@outlasting_github
def plan_run(workflow: Workflow, kind: str, payload: bytes) -> Assignment | None:
    """None if nothing is to run."""
    event = read_event(kind.removesuffix("_target"), payload, name=workflow.policy.name)
    if not isinstance(event, PullEvent):
        return None
    pull = workflow.client.pull_or_merge_group(event.name)
    only_talk = event.requests and all(isinstance(it.command, Help | Mistake) for it in event.requests)
    if pull is None or pull.state == "closed" or only_talk:
        _follow(workflow, event, pull, PullState(commits=None, touches_dtensor=False))
        if pull and not event.requests:
            update_stack_above(workflow, pull)
        return None
    seen = read_pull(workflow, event.name, pull, for_command=bool(event.requests))
    state, asked = _follow(workflow, event, pull, seen.state)
    # An event about the PR itself reruns it, as does the Re-run button of that event's workflow run.
    afresh = seen.data is None or not (event.requests or event.report_deleted)
    due = gate.reviews_due(replace(state, results=()) if afresh else state, workflow.policy)
    if Validate() in asked:
        due += gate.reviews_due(gate.with_started(state, Validate()), workflow.policy)
    reviews = [
        AssignedReview(id=f"{workflow.run_id}-{index}", command=command, requests=tuple(asked.get(command, ())))
        for index, command in enumerate(dict.fromkeys([*asked, *due]))
    ]
    _start(workflow, replace(seen, state=state), reviews)
    if not (reviews and state.commits):
        return None
    return Assignment(
        name=event.name, commits=state.commits, reviews=tuple(reviews), has_waivers=bool(state.memory.waivers)
    )


def _follow(
    workflow: Workflow, event: PullEvent, pull: Pull | None, state: PullState
) -> tuple[PullState, dict[Validate, list[Request]]]:
    """The state after the event's commands, and the reviews that they ask for."""
    client, asked = workflow.client, dict[Validate, list[Request]]()
    for request in event.requests:
        answer, state = replies.follow_request(client, request, state, workflow.policy, pull)
        replies.acknowledge(client, request, answer)
        if isinstance(answer, Validate):
            asked.setdefault(answer, []).append(request)
            continue
        data = CommentData(waiver=answer if isinstance(answer, Waiver) else None)
        text = with_data(messages.reply(answer, name=workflow.policy.name), data)
        replies.reply(client, int(event.name), request, text)
    return state, asked


def _start(workflow: Workflow, seen: Snapshot, reviews: Sequence[AssignedReview]) -> None:
    # A review replaces one of the same command that is under way: its workflow run may be gone for good.
    commands = [review.command for review in reviews]
    replaced = {it.id for it in seen.state.results if it.running and it.command in commands}
    replaced -= {review.id for review in reviews}

    def with_reviews(state: PullState) -> PullState:
        state = replace(state, results=[result for result in state.results if result.id not in replaced])
        for review in reviews:
            if all(result.id != review.id for result in state.results):
                state = gate.with_started(state, review.command, review_id=review.id)
        return state

    update_stack_above(workflow, seen.pull, update(workflow, seen, with_reviews, rewrite=True))
