from shardbot.review.running.gpu import share_for_the_gpu
from shardbot.review.running.results import OnOneTree, SubjectResults
from shardbot_validator.protocol.results import CaseResult, Cases


def shared(subject, *, stood_in=False, earlier=()):
    """Of two steps, in each of which the first case was right on the CPU."""
    statuses = {"a": "correct", "b": "incorrect", "c": "communicates", "d": "refuses"}
    results = {name: CaseResult(id=name, status=statuses.get(name, "correct")) for name in [*statuses, *earlier]}
    work = [Cases(subject=subject, cases=[{"id": name} for name in step]) for step in ("ab", "cd")]
    share = list(share_for_the_gpu(work, {subject: SubjectResults(OnOneTree(results))}, [subject] * stood_in))
    assert all(cases.device == "cuda" for cases in share)
    return [case["id"] for cases in share for case in cases.cases]


def test_the_gpu_gets_an_ops_first_right_cases_once():
    assert shared("aten.mm.default") == ["a@cuda"]
    assert shared("aten.mm.default", earlier=["z@cuda"]) == []


def test_it_gets_every_right_case_in_which_a_plain_kernel_stood_in():
    assert shared("aten._fused_rms_norm.default", stood_in=True, earlier=["z@cuda"]) == ["a@cuda", "c@cuda"]


def test_it_gets_no_variant_and_no_subject_that_is_not_an_op():
    assert shared("aten.add_.Tensor") == shared("dtensor.random", stood_in=True) == []
