from shardbot.review.findings.grid import grid
from shardbot.review.running.results import OnOneTree, SubjectResults
from shardbot_validator.protocol.report.findings import Collective
from shardbot_validator.protocol.results import CaseResult
from shardbot_validator.protocol.rules import Rule


def tree(*cases, missing=()):
    results = {
        str(n): CaseResult(**{"id": str(n), "inputs": ["S(0)"], "outputs": "R"} | own) for n, own in enumerate(cases)
    }
    return OnOneTree(results, dict.fromkeys(missing, ""))


def cells(*cases, confirmed=(), missing=()):
    return grid(SubjectResults(head=tree(*cases, missing=missing)), set(map(Rule.parse, confirmed)), ())


def moving(kind, elements, **more):
    return {"status": "communicates", "collectives": [Collective(kind=kind, elements=elements)], **more}


def test_a_cell_has_the_collectives_of_its_plainest_case_that_moves_anything_by_itself():
    [cell] = cells(
        moving("all-reduce", 4, size=1, shows_a_rule=False),
        moving("broadcast", 0, size=2),
        moving("all-to-all", 8, size=9),
        moving("all-gather", 4, size=3, outputs="S(1)"),
    )
    assert (cell.status, cell.outputs, cell.collectives) == ("communicates", "S(1)", ["all-gather"])


def test_a_cell_counts_its_outcomes_and_keeps_an_error_that_only_some_cases_raise():
    [cell] = cells(
        {"status": "refuses", "problem": "IndexError: on an odd call", "rarity": 2},
        {"status": "refuses", "problem": "RuntimeError: " + "x" * 999},
        {"status": "correct"},
        {"status": "no result", "problem": "ours"},
    )
    assert (cell.status, cell.cases) == ("correct", {"correct": 1, "refuses": 2})
    assert cell.error.startswith("RuntimeError: x") and len(cell.error) == 300


def test_only_a_rule_that_real_ranks_confirmed_makes_a_cell_red_on_any_mesh():
    found = cells(
        {"status": "incorrect", "inputs": ["[R, S(0)]"], "outputs": "[R, R]"},
        {"status": "incorrect", "inputs": ["S(1)"]},
        {"status": "correct", "inputs": ["S(1)"]},
        {"status": "incorrect", "inputs": ["S(2)"]},
        confirmed=["S(0) -> R"],
    )
    assert [(cell.inputs, cell.status, cell.cases) for cell in found] == [
        (["S(1)"], "correct", {"unconfirmed": 1, "correct": 1}),
        (["[R, S(0)]"], "incorrect", {"incorrect": 1}),
    ]


def test_a_missing_rule_gives_its_outputs_and_the_base_its_status():
    own = SubjectResults(head=tree(moving("all-gather", 4), missing=["S(0) -> S(0)"]), base=tree({"status": "correct"}))
    [cell] = grid(own, (), ())
    assert (cell.status, cell.outputs, cell.base_status) == ("missing", "S(0)", "correct")
