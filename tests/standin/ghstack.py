"""Stacks of PRs, with the branches and commits that ghstack makes."""

from dataclasses import dataclass

from tests.standin.state import MAINTAINER


@dataclass
class Entry:
    number: int
    files: dict
    options: dict
    is_changed: bool = True
    orig: str | None = None


class Ghstack:
    """With `direct`, a PR's base is the head branch of the one below, and no description lists the stack."""

    def __init__(self, github, *, direct=False):
        self.github, self.direct, self.entries = github, direct, []

    @property
    def numbers(self):
        return [entry.number for entry in self.entries]

    def head(self, number):
        return self.github.pulls[number]["head"]["sha"]

    def add(self, files, *, at=None, **options):
        """Returns the number that the PR will get."""
        number = max([len(self.github.pulls), *self.numbers]) + 1
        self.entries.insert(len(self.entries) if at is None else at, Entry(number, files, options))
        return number

    def amend(self, number, files):
        entry = self.entries[self.numbers.index(number)]
        entry.files, entry.is_changed = files, True

    def submit(self, *, restack=True, top_first=False):
        """Without `restack`, unchanged PRs get no push, as when the files below them stay the same on the whole."""
        github = self.github
        deliver, github.on_delivery = github.on_delivery, (held := []).append  # All branches are pushed at once.
        lower, has_moved = None, False
        for entry in self.entries:
            has_moved |= entry.is_changed
            if has_moved:
                trailer = f"Pull-Request: https://github.com/{github.repository}/pull/{entry.number}"
                entry.orig = github.commit(lower.orig if lower else "main", entry.files, message=trailer)
                github.set_branch(self._branch(entry, "orig"), entry.orig)
            if entry.is_changed or (restack and has_moved and github.pulls[entry.number]["state"] == "open"):
                self._push(entry, lower)
            lower, entry.is_changed = entry, False
        github.on_delivery = deliver
        for delivery in reversed(held) if top_first else held:
            deliver(delivery)

    def _branch(self, entry, kind):
        return f"gh/{MAINTAINER}/{entry.number}/{kind}"

    def _push(self, entry, lower):
        github, is_new = self.github, entry.number not in self.github.pulls
        parent = self.head(lower.number) if lower else "main"
        if self.direct:
            base = self._branch(lower, "head") if lower else "main"
        else:
            github.set_branch(base := self._branch(entry, "base"), parent)
        head = github.commit(parent, entry.files, merging=None if is_new else self.head(entry.number))
        github.set_branch(branch := self._branch(entry, "head"), head)
        if is_new:
            github.open_pull(head, base=base, branch=branch, **entry.options)
        else:
            github.push(entry.number, head)
        if not self.direct:
            github.change_pull(entry.number, "edited", body="".join(f"* #{it}\n" for it in reversed(self.numbers)))
