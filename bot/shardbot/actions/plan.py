"""The first job: read the event, answer what needs no review, and say which reviews are to run on which commits."""

from dataclasses import dataclass, field, replace

import tenacity

from shardbot.actions.stored import Record, with_data
from shardbot.actions.update import update
from shardbot.actions.workflow import AssignedReview, Assignment, Workflow, is_of_run, outlasting_github
from shardbot.gate import decision as gate
from shardbot.gate.commands import Help, Mistake, Request, Validate
from shardbot.gate.decision import PullState
from shardbot.gate.requests import Reply
from shardbot.github import replies
from shardbot.github.events import PullEvent, read_event
from shardbot.github.records import Pull
from shardbot.render.github import messages

_RUN_SECONDS = 5 * 3600  # More than the time limits of review.yml's jobs together.


def plan_run(workflow: Workflow, kind: str, payload: bytes) -> Assignment | None:
    """None if nothing is to run."""
    event = read_event(kind.removesuffix("_target"), payload, name=workflow.policy.name)
    return _Planning(workflow, event).run() if isinstance(event, PullEvent) else None


@dataclass
class _Planning:
    workflow: Workflow
    event: PullEvent
    _answers: dict[Request, Validate | Reply] = field(default_factory=dict)

    @outlasting_github
    def run(self) -> Assignment | None:
        workflow, event = self.workflow, self.event
        talk = {it: command for it in event.requests if isinstance(command := it.command, Help | Mistake)}
        self._answers |= talk
        is_all_talk = event.requests and len(talk) == len(event.requests)
        state = (Record() if is_all_talk else self._update()).state
        for request, answer in self._answers.items():
            replies.acknowledge(workflow.client, request, answer)
            if not isinstance(answer, Validate):
                text = with_data(messages.reply(answer, name=workflow.policy.name))
                replies.reply(workflow.client, int(event.name), request, text)
        ours = [it for it in state.results if it.running and it.id == workflow.review_id(it.command)]
        if not (ours and state.commits):
            return None
        reviews = tuple(AssignedReview(id=result.id, command=result.command) for result in ours)
        return Assignment(
            name=event.name, commits=state.commits, reviews=reviews, has_waivers=bool(state.memory.waivers)
        )

    # ghstack pushes a stack's commits after it has opened the PRs, and no event tells of that.
    @tenacity.retry(
        retry=tenacity.retry_if_result(lambda record: record.lower is None),
        wait=tenacity.wait_fixed(20),
        stop=tenacity.stop_after_attempt(8),
        retry_error_callback=lambda last: last.outcome and last.outcome.result(),
    )
    def _update(self) -> Record:
        return update(self.workflow, self.event.name, self._change, event=self.event)

    def _change(self, record: Record, pull: Pull | None) -> Record:
        workflow, now = self.workflow, self.workflow.client.connection.answered_at
        state, wanted = self._follow_commands(record, pull)
        if record.head is None:
            return record.but(state=state)
        is_stale = now - record.started_at > _RUN_SECONDS
        wanted += [it.command for it in state.results if it.running and (is_stale or is_of_run(it, workflow.run))]
        if workflow.attempt > 1 and not self.event.requests:  # The Re-run button.
            wanted += gate.reviews_due(replace(state, results=()), workflow.policy)
        for command in dict.fromkeys([*wanted, *gate.reviews_due(state, workflow.policy)]):
            review_id = workflow.review_id(command)
            if all(result.id != review_id for result in state.results):
                # It replaces one of the same command that is under way, whose workflow run may be gone for good.
                others = [it for it in state.results if not (it.running and it.command == command)]
                state = gate.with_started(replace(state, results=others), command, review_id=review_id)
                record = record.but(started_at=now)
        return record.but(state=replace(state, unattended=False))

    def _follow_commands(self, record: Record, pull: Pull | None) -> tuple[PullState, list[Validate]]:
        """The state after the event's commands, and the reviews that they newly ask for."""
        workflow, state, wanted = self.workflow, record.state, []
        for request in self.event.requests:
            if request not in state.memory.awaited:
                asked_of = state if record.head else replace(state, commits=None)
                answer, followed = replies.follow_request(workflow.client, request, asked_of, workflow.policy, pull)
                state = replace(state, memory=followed.memory)
                self._answers[request] = answer
                wanted += [answer] if isinstance(answer, Validate) else []
        return state, wanted
