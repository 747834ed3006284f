import pytest

from shardbot.options import Options
from shardbot.runner.host import Host
from shardbot.xfails import XfailOutcome
from shardbot.xfails.choice import Choice
from shardbot.xfails.repair import wanted_marks
from shardbot.xfails.trials import SAMPLING_BUDGET, TARGETED_BUDGET, Trials
from shardbot_validator.protocol.report import Report, Run
from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.xfails import GeneratedTest, Listing, Result
from shardbot_validator.xfails.failures import describe_failure


class Scripted:
    """A suite whose every test has the given mark, and the given result at each attempt."""

    options, host = Options(op_seconds=1), Host(jobs=1)

    def __init__(self, script, names="t"):
        mark, *self.statuses = script.split()
        tests = {name: GeneratedTest(family="f", name=name, mark=None if mark == "plain" else mark) for name in names}
        self.listing = lambda: Listing(tests=tests)
        self.label = str

    def run(self, test, attempt=0):
        status = self.statuses[attempt]
        return Result(
            status=status.replace("guard", "failed"), guard="u0 < 4" if status == "guard" else None, seconds=1
        )


@pytest.mark.parametrize(
    ("head", "base", "found", "mark"),
    [
        ("xfail failed", "xfail", None, True),
        ("plain passed", "plain", None, False),
        ("xfail skipped", "xfail", None, None),
        ("xfail passed passed", "xfail failed failed", "new unexpected_success", False),
        ("xfail passed passed", "plain passed passed", "new unexpected_success", False),
        ("xfail passed passed", "xfail passed passed", "existing unexpected_success", None),
        ("plain guard guard", "xfail failed failed", "new unbacked_failure", True),
        ("plain guard guard", "plain passed passed", "new unbacked_failure regression", True),
        ("plain failed failed", "plain guard guard", "existing failure", None),
        ("plain failed failed", "plain skipped skipped", "new failure", True),
        ("plain failed failed", "skip", "new failure", True),
        ("plain failed failed", None, "new failure", True),
        ("xfail passed failed", "xfail", "flaky", None),
        ("xfail passed passed", "xfail failed passed", "flaky", None),
        ("xfail unfinished", "xfail", "unfinished", False),
        ("xfail passed unfinished", "xfail", "unfinished", False),
        ("xfail passed passed", "xfail unfinished", "unfinished", None),
    ],
)
def test_a_flip_is_repeated_and_compared_with_the_base(head, base, found, mark):
    trials = Trials(suite := Scripted(head), base and Scripted(base))
    trials.run([Choice("t", "why")])
    flip, unsettled = trials.done["t"].flip, trials.done["t"].unsettled
    assert found == (
        f"{flip.change} {flip.kind}{' regression' * flip.regression}" if flip else unsettled and unsettled.state
    )
    wanted = wanted_marks(suite.listing().tests, trials.done).get("t")
    assert mark == (wanted and wanted.xfail)


@pytest.mark.parametrize(("targeted", "budget"), [(True, TARGETED_BUDGET), (False, SAMPLING_BUDGET)])
def test_tests_beyond_the_budget_are_named(targeted, budget):
    names = [f"op{number}" for number in range(30)]
    trials, outcome = Trials(Scripted("plain passed", names), None), XfailOutcome()
    trials.run([Choice(name, "why", targeted) for name in names])
    trials.add_to(outcome)
    assert (outcome.tests_run, outcome.ops_not_run) == (budget + 1, set(names[budget + 1 :]))


@pytest.mark.parametrize("flips_block", [True, False])
@pytest.mark.parametrize(
    ("script", "count", "targeted", "lost"),
    [
        ("xfail failed", 1, True, None),
        ("xfail passed failed", 1, True, None),
        ("plain passed", 30, False, None),
        ("plain passed", 30, True, "19 did not fit"),
        ("xfail unfinished", 1, False, "1 did not finish"),
    ],
)
def test_lost_tests_leave_the_verdict_undecided_only_where_flips_block(script, count, targeted, lost, flips_block):
    names = [f"op{number}" for number in range(count)]
    trials, outcome = Trials(Scripted(script, names), None), XfailOutcome(must_finish=flips_block)
    trials.run([Choice(name, "why", targeted) for name in names])
    trials.add_to(outcome)
    because = outcome.add_to(Report(verdict="pass", run=Run(command="diff"))).undecided_because
    assert lost in because if lost and flips_block else because is None


def raised(source):
    with pytest.raises(Exception) as caught:
        exec(compile(source, "/tree/torch/distributed/tensor/_ops/rule.py", "exec"))
    return caught.value


@pytest.mark.parametrize("phrase", ["guard on", "extract specialized integer from"])
def test_a_guard_is_found_in_an_exception_that_another_hides(phrase):
    failure = describe_failure(
        raised(
            "try:\n"
            f"    raise ValueError('Could not {phrase} data-dependent expression Ne(u0, 4) (unhinted: Ne(u0, 4)).')\n"
            "except ValueError:\n"
            "    raise RuntimeError('Dynamo failed') from None"
        )
    )
    assert failure.guard == "Ne(u0, 4)"
    assert failure.frame == SourceLine("torch/distributed/tensor/_ops/rule.py", 2)


def test_a_threaded_failure_is_told_by_its_thread_and_not_by_the_wrapper():
    thread = (
        'Traceback (most recent call last):\n  File "/t/torch/distributed/tensor/_api.py", line 7, in f\n    g()\n'
        f"ValueError: bad {'tensor ' * 9000}\n"
    )
    failure = describe_failure(RuntimeError(f"Thread 0 exited with exception:\n{thread}"))
    assert failure.error.startswith("ValueError: bad tensor") and len(failure.error) <= 300
    assert (failure.guard, failure.frame.line) == (None, 7)
