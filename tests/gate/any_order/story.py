"""One random history, and how each PR should stand after it, by the manual and with none of the gate's code.

Between two deeds a route runs only some of its jobs. The story waits for it just where a person would, or where the
right answer would depend on who came first: a waiver, for one, ends if a commit without its fault was reviewed.
"""

import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from tests.gate.any_order.routes import HIDDEN_OP, OPS, Actions, App
from tests.standin import Fault
from tests.standin.ghstack import Ghstack

FAULTS = [(op, cause) for op in OPS for cause in ("sum", "max")]
HIDDEN = (HIDDEN_OP, "avg")
CONCLUSIONS = {"clear": "success", "undecided": "neutral", "blocked": "failure"}
"""From best to worst."""
REQUESTS = ("GET .*/pulls/", "/compare/", "/compare/", "/permission", "/comments", "/check-runs", "POST", "PATCH", "")


@dataclass(frozen=True)
class Content:
    faults: frozenset = frozenset()
    imports: bool = True
    touches_dtensor: bool = True

    def files(self, name):
        lines = [
            "right",
            *(f"wrong {op} {cause}" for op, cause in sorted(self.faults)),
            *["undecided"] * (not self.imports),
        ]
        return {
            f"torch/distributed/tensor/{name}.py": "\n".join(lines) if self.touches_dtensor else None,
            name: "other",
        }


@dataclass
class Pull:
    number: int
    content: Content
    draft: bool = False
    may_run: bool = True
    stack: Ghstack | None = field(default=None, repr=False)
    is_open: bool = True
    waived: set = field(default_factory=set)
    hidden_op: str = "not asked"
    """Then `asked` until the story has waited for the answer, and `rechecked` if that was a block."""
    is_draft_validated: bool = False

    @property
    def is_reviewed(self):
        return self.may_run and (not self.draft or self.is_draft_validated)

    @property
    def concerns_us(self):
        return self.content.touches_dtensor or self.hidden_op == "rechecked"

    @property
    def found(self):
        return self.content.faults - (set() if self.hidden_op == "rechecked" else {HIDDEN})

    @property
    def status(self):
        if not self.concerns_us:
            return "clear"
        if not (self.is_reviewed and self.content.imports):
            return "undecided"
        return "blocked" if self.found - self.waived else "clear"


class Story:
    def __init__(self, seed, route, folder):
        self.chance, self.route = random.Random(seed), route(random.Random(f"jobs {seed}"), folder)
        self.github, self.pulls, self.comments, self.told, self.ends = self.route.github, {}, [], [], []
        self.route.overlap, self.route.loss = self.chance.choice([0, 0.05]), self.chance.choice([0, 0.3])

    def play(self, deeds):
        weights = {"open": 1, "open_stack": 1, "open_twin": 4, "push": 4, "push_twin": 1, "split": 1, "edit": 1}
        weights |= {"close_or_reopen": 4, "ready": 1, "command": 4, "waive": 5, "forget": 2, "lock": 1}
        weights |= {"fail_requests": 3, "kill": 1, "check_unfinished": 1, "settle": 1}
        self.chance.choice([self.open, self.open, self.open_stack])()
        while len(self.told) < deeds:
            self.github.tick()
            [deed] = self.chance.choices(list(weights), list(weights.values()))
            getattr(self, deed)()
            self._run_some_jobs()
        self.settle()

    def _run_some_jobs(self):
        for _ in range(self.chance.choice([0, 0, 1, 2, 5])):
            self.route.step()

    def _maybe_push_meanwhile(self, pull):
        """The author mends something else, before the bot has answered."""
        if self.chance.random() < 0.5:
            self._run_some_jobs()
            self.github.tick()
            self._push(pull, pull.content)

    def _pick(self, condition=lambda pull: True):
        fitting = [pull for pull in self.pulls.values() if pull.is_open and condition(pull)]
        return self.chance.choice(fitting) if fitting else None

    def _head(self, pull):
        return self.github.pulls[pull.number]["head"]["sha"]

    def _content(self, like=None):
        if like and self.chance.random() < 0.5:
            more = self.chance.sample(FAULTS, self.chance.choice([0, 0, 1]))
            return Content(like.faults.union(more))
        kinds = [Content(), Content(touches_dtensor=False), Content(imports=False), Content(frozenset([HIDDEN]))]
        wrong = Content(frozenset(self.chance.sample(FAULTS, self.chance.choice([1, 2]))))
        return self.chance.choices([*kinds, wrong], [2, 2, 1, 3, 5])[0]

    def _new_pull(self, number, content, **facts):
        """The options that GitHub needs to open it."""
        draft, is_outsider = self.chance.random() < 0.1, self.chance.random() < 0.2
        self.pulls[number] = pull = Pull(number, content, draft, not is_outsider, **facts)
        self.told.append(f"open {pull}")
        return {"draft": draft, "author": "outsider" if is_outsider else "maintainer"}

    def open(self):
        if len(self.pulls) < 4:
            content = self._content()
            self.github.open_pull(
                self.github.commit("main", content.files("a")), **self._new_pull(len(self.pulls) + 1, content)
            )

    def open_twin(self):
        if len(self.pulls) < 4 and (first := self._pick(lambda pull: not pull.stack)):
            self.github.open_pull(self._head(first), **self._new_pull(len(self.pulls) + 1, first.content))
            self.told.append(f"  at the commit of {first.number}")

    def open_stack(self):
        if len(self.pulls) < 3:
            stack = Ghstack(self.github, direct=self.chance.random() < 0.4)
            for _ in range(self.chance.choice([2, 2, 3])):
                self._add_to(stack, self._content())
            stack.submit(top_first=self.chance.random() < 0.5)

    def _add_to(self, stack, content, at=None):
        number = len(self.pulls) + 1
        stack.add(content.files(str(number)), at=at, **self._new_pull(number, content, stack=stack))

    def _change(self, pull, content):
        """Call this before a push."""
        shows_hidden = {HIDDEN in it.faults for it in (pull.content, content)}
        if pull.waived - pull.content.faults or (pull.hidden_op == "asked" and len(shows_hidden) > 1):
            self.settle()
        pull.content, pull.is_draft_validated = content, False
        self.told.append(f"push {pull.number} {content}")

    def push(self):
        if pull := self._pick():
            self._push(pull, self._content(like=pull.content))

    def _push(self, pull, content):
        self._change(pull, content)
        if not pull.stack:
            self.github.push(pull.number, self.github.commit("main", content.files("a")))
            return
        pull.stack.amend(pull.number, content.files(str(pull.number)))
        restack = self.chance.random() < 0.5
        for number in pull.stack.numbers[pull.stack.numbers.index(pull.number) + 1 :] if restack else ():
            self.pulls[number].is_draft_validated &= not self.pulls[number].is_open
        pull.stack.submit(restack=restack, top_first=self.chance.random() < 0.5)

    def push_twin(self):
        pull = self._pick(lambda pull: not (pull.stack or pull.draft))
        if pull and (other := self._pick(lambda it: not it.stack and self._head(it) != self._head(pull))):
            self._change(pull, other.content)
            self.told.append(f"  to the commit of {other.number}")
            self.github.push(pull.number, self._head(other))

    def split(self):
        """A PR's change moves to a new one above it. The files stay the same for those higher up, who get no push."""
        if len(self.pulls) < 5 and (pull := self._pick(lambda pull: pull.stack and not pull.stack.direct)):
            moved = pull.content
            self._change(pull, Content())
            pull.stack.amend(pull.number, Content().files(str(pull.number)))
            self._add_to(pull.stack, moved, at=pull.stack.numbers.index(pull.number) + 1)
            pull.stack.submit(restack=False)

    def edit(self):
        if pull := self._pick():
            listed = self.chance.sample(sorted(self.pulls), self.chance.randint(0, len(self.pulls)))
            self.told.append(f"describe {pull.number} with {listed}")
            self.github.change_pull(pull.number, "edited", body="".join(f"* #{number}\n" for number in listed))

    def close_or_reopen(self):
        closed = [pull for pull in self.pulls.values() if not pull.is_open]
        pull = self.chance.choice([*closed, *closed, *self.pulls.values()])
        if pull.is_open and pull.waived - pull.content.faults:
            self.settle()
        elif pull.is_open and pull.hidden_op == "asked":  # A command on a closed PR is refused.
            self.check_unfinished()
        self.told.append(f"{'close' if pull.is_open else 'reopen'} {pull.number}")
        (self.github.close if pull.is_open else self.github.reopen)(pull.number)
        pull.is_open = not pull.is_open

    def ready(self):
        if pull := self._pick(lambda pull: pull.draft):
            self.told.append(f"ready {pull.number}")
            pull.draft = False
            self.github.change_pull(pull.number, "ready_for_review", draft=False)

    def _say(self, pull, line):
        """As a maintainer who has not spoken before, so that no limit on one user applies."""
        self.github.permissions[login := f"lead{len(self.told)}"] = "write"
        self.told.append(f"{login} on {pull.number}: {line}")
        self.comments.append((pull.number, self.github.comment(pull.number, f"@shardbot {line}", by=login), login))

    def command(self):
        if pull := self._pick(lambda pull: HIDDEN in pull.content.faults or not pull.is_reviewed) or self._pick():
            names_op = not pull.draft and self.chance.random() < 0.7
            self._say(pull, f"validate {HIDDEN_OP}" if names_op else "validate")
            pull.may_run, pull.is_draft_validated = True, pull.draft
            if names_op and pull.hidden_op == "not asked":
                pull.hidden_op = "asked"
            if pull.draft:
                self.settle()
            self._maybe_push_meanwhile(pull)

    def waive(self):
        if self._pick(lambda pull: pull.status == "blocked" or pull.hidden_op == "asked"):
            self.settle()  # A maintainer waives what they can see.
        if pull := self._pick(lambda pull: pull.status == "blocked"):
            _, cause = self.chance.choice(sorted(pull.found - pull.waived))
            by_outsider = self.chance.random() < 0.1
            if by_outsider:
                self.github.comment(pull.number, f"@shardbot waive {cause} trust me", by="outsider")
                return
            self._say(pull, f"waive {cause} on purpose")
            pull.waived |= {fault for fault in pull.found if fault[1] == cause}
            self._maybe_push_meanwhile(pull)

    def forget(self):
        """A maintainer leaves, or their comment is deleted, or all of the bot's comments on a PR are."""
        if not self.comments:
            return
        self.check_unfinished()
        number, comment, login = self.comments.pop(self.chance.randrange(len(self.comments)))
        how = self.chance.choice(["leaves", "deletes", "the bot's comments go"])
        self.told.append(f"{login} on {number}: {how}")
        if how == "leaves":
            del self.github.permissions[login]
        for comment_id in {"leaves": [], "deletes": [comment]}.get(
            how, [it["id"] for it in self.github.bot_comments(number, "")]
        ):
            self.github.delete_comment(number, comment_id)

    def lock(self):
        if pull := self._pick():
            self.told.append(f"lock or unlock {pull.number}")
            self.github.locked ^= {pull.number}

    def fail_requests(self):
        status, pattern = self.chance.choice([404, 404, 502, None]), self.chance.choice(REQUESTS)
        # A 404 for a user's permission is believed in the end. Any other failure may outlast a request's retries.
        times = self.chance.choice([1, 3] if status == 404 and pattern in ("/permission", "") else [1, 3, 7])
        has_effect = status != 404 and pattern in ("POST", "PATCH") and self.chance.random() < 0.5
        self.github.faults[:] = [fault := Fault(pattern, status, times, has_effect, message="Not Found")]
        self.told.append(str(fault))
        self.push()

    def kill(self):
        self.route.requests_until_killed = self.chance.randrange(25)
        self.told.append(f"kill after {self.route.requests_until_killed} requests")

    def _statuses(self):
        """By commit: the worst of the open PRs at it, and of those below them."""
        statuses = {}
        for pull in filter(lambda pull: pull.is_open, self.pulls.values()):
            numbers = pull.stack.numbers if pull.stack else [pull.number]
            landing = [self.pulls[number] for number in numbers[: numbers.index(pull.number) + 1]]
            statuses.setdefault(self._head(pull), []).extend(it.status for it in landing if it.is_open)
        return {head: max(each, key=list(CONCLUSIONS).index) for head, each in statuses.items()}

    def check_unfinished(self):
        """The bot has heard of everything, though reviews may still be under way."""
        self.told.append("all but the reviews is done")
        self.route.catch_up(reviews=False)
        for head, status in self._statuses().items():
            assert status != "blocked" or self.github.merge_bot_would(head) != "merge", f"{head} may merge"

    def settle(self):
        self.told.append("all is done")
        self.route.catch_up(reviews=True)
        self.github.tick()
        for pull in filter(lambda pull: pull.is_open, self.pulls.values()):
            if pull.hidden_op == "asked":
                pull.hidden_op = "rechecked" if HIDDEN in pull.content.faults else "not asked"
            if not pull.concerns_us or (pull.is_reviewed and pull.content.imports):
                pull.waived &= pull.found
        for head, status in self._statuses().items():
            check = self.github.checks_on(head)[-1]
            end = check["conclusion"], self.github.merge_bot_would(head)
            wanted = CONCLUSIONS[status], "refuse" if status == "blocked" else "merge"
            numbers = [pull.number for pull in self.pulls.values() if self._head(pull) == head]
            assert end == wanted, f"{numbers} should be {status}, and is {end}: {check['output']['title']}"
            # An unrelated PR shows a report only if a command came after its last push, which is a matter of timing.
            is_unrelated = status == "clear" and not all(self.pulls[number].concerns_us for number in numbers)
            self.ends.append((numbers, status if is_unrelated else check["output"]["title"]))


def play(seed, *, deeds=12):
    """Raises AssertionError, with the history, if a promise is broken on either route or the two end differently."""
    ends = []
    for route in (App, Actions):
        with tempfile.TemporaryDirectory() as folder:
            story = Story(seed, route, Path(folder))
            try:
                story.play(deeds)
                ends.append(story.ends)
                assert ends[0] == ends[-1], f"the routes differ: {ends}"
            except Exception as error:
                error.add_note("\n".join([f"On {route.__name__}, with seed {seed}:", *story.told]))
                raise
