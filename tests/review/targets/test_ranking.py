from shardbot.review.change.statements import read_source
from shardbot.review.planning.subjects import Origin, Subject
from shardbot.review.targets import ranking
from shardbot.review.targets.index import Index
from shardbot_validator.protocol.results import Registry
from shardbot_validator.protocol.subjects import OPERATIONS
from tests.review.sources import SOURCE, edits


def aimed(head):
    """The index says that one subject takes the branch, one does not, and one never calls the function."""
    keys = [statement.key for statement in read_source(SOURCE.encode()).functions["clip"].statements]
    index = Index(keys, {"dtensor.gradients": ["9", "7"], "dtensor.layouts": ["9"], "dtensor.compile": ["0"]})
    subjects = {name: Subject(name, OPERATIONS[name], Origin(name)) for name in index.steps}
    fields = dict.fromkeys(Registry.__dataclass_fields__, ())
    change = edits(head)
    targets = ranking.by_index(change.all, change, index, subjects, Registry(**fields), lambda: set(subjects))
    return {target.subject.name: (target.closeness == 1, target.order) for target in targets}


def test_only_the_steps_that_execute_an_edit_are_aimed_at():
    assert aimed(SOURCE.replace("return LIMIT", "return 0")) == {"dtensor.gradients": (True, [1])}


def test_new_code_is_approached_through_the_statement_before_it():
    assert aimed(SOURCE.replace("log(x)\n", "log(x)\n        x += 1\n")) == {"dtensor.gradients": (False, [1])}
