"""The check on one commit, which all the open PRs at it share, and the status that repeats it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from shardbot.actions import upgrade
from shardbot.actions.stored import CheckData, Record, pack, unpack
from shardbot.actions.workflow import Workflow, is_of_run
from shardbot.digests import digest
from shardbot.gate.decision import abandoned, decide
from shardbot.gate.policy import worst
from shardbot.github.client import PASSING
from shardbot.render.github.display import Check, display


@dataclass(frozen=True)
class Checks:
    workflow: Workflow
    record_of: Callable[[str], Record | None]
    _written: dict[str, str] = field(default_factory=dict)

    def show(self, head: str, name: str, record: Record, new_runs: Iterable[int], *, force: bool) -> bool:
        """Bring the check up to date, now that this PR is at `head` or has left it. Whether that took a write."""
        workflow, policy = self.workflow, self.workflow.policy
        there = workflow.client.check(head, policy.name)
        old = unpack(CheckData, there.text if there else None) or CheckData(format=2, names=upgrade.names_in(there))
        records = {other: self.record_of(other) for other in old.names if other != name} | {name: record}
        here = {name: it for name, it in records.items() if it and it.head == head}
        runs = tuple(sorted({*old.runs, *new_runs}))
        if here:
            decisions = {name: decide(it.state, policy) for name, it in here.items()}
            shown = worst({name: it.status for name, it in decisions.items()})
            check = display(decisions[shown], policy, head=head, lower=here[shown].lower).check
        elif there and there.conclusion is None:
            check = display(abandoned(policy), policy, head=head).check
        else:
            return False
        # PyTorch's merge bot reads only the newest run of a workflow, and GitHub files our check under the first.
        running = [result for it in here.values() for result in it.state.results if result.running]
        may_go_unseen = len(runs) > 1 and not any(is_of_run(result, runs[-1]) for result in running)
        text = pack(CheckData(format=2, names=tuple(sorted(here)), runs=runs, shown=digest(check, may_go_unseen)))
        # What we wrote counts too: our status may have landed after that of the run that wrote this text.
        if there and there.text == text == self._written.get(head, None if force else text):
            return False
        self._write(head, replace(check, text=text, details_url=check.details_url or workflow.url), may_go_unseen)
        self._written[head] = text
        return True

    def _write(self, head: str, check: Check, may_go_unseen: bool) -> None:
        """A status belongs to no workflow run, so the merge bot always reads it. But a pending one makes it give up,
        where an open check makes it wait. So the status is pending only if nothing else would hold the merge."""
        client, name = self.workflow.client, self.workflow.policy.name
        context = f"{name} / may merge"
        if check.conclusion:
            client.put_status(head, context, check)
        runs = client.put_check(head, name, check)
        if not check.conclusion and (may_go_unseen or runs is None or any(it.conclusion in PASSING for it in runs)):
            client.put_status(head, context, check)
