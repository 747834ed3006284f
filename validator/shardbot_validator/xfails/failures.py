"""Boils a test's failure, which runs to kilobytes of tensors, down to an error, a guard and a frame."""

import re
import traceback

from shardbot_validator.protocol.report.findings import SourceLine
from shardbot_validator.protocol.xfails import Result

MAX_CHARACTERS = 300
_TRACEBACK = "Traceback (most recent call last):\n"
_DTENSOR_FRAME = re.compile(r'^  File ".*/(torch/distributed/tensor/[^"]+)", line (\d+)', re.M)
# Dynamo often prints these phrases without the name of the exception, GuardOnDataDependentSymNode.
_GUARD = re.compile(
    r"Could not (?:guard on|extract specialized integer from) data-dependent expression (.+?)(?: \(unhinted|$)", re.M
)
_NO_STRATEGY = re.compile(r"Operator \S+ does not have a sharding strategy registered")


def describe_failure(error: BaseException) -> Result:
    """Works on text, since a threaded test raises its threads' tracebacks as one message."""
    text = "".join("".join(traceback.format_exception(link, chain=False)) for link in _root_first(error))
    tracebacks = text.split(_TRACEBACK)[1:] or [text]
    guard = _GUARD.search(text)
    in_dtensor = [part for part in tracebacks if _DTENSOR_FRAME.search(part)]
    origin = next((part for part in in_dtensor if _GUARD.search(part)), (in_dtensor or tracebacks[-1:])[0])
    frames = _DTENSOR_FRAME.findall(origin)
    missing = None if guard else _NO_STRATEGY.search(text)
    message = (
        missing[0]
        if missing
        else next((line for line in origin.splitlines() if line[:1].strip()), type(error).__name__)
    )
    return Result(
        status="failed",
        error=message[:MAX_CHARACTERS],
        guard=guard[1][:MAX_CHARACTERS] if guard else None,
        frame=SourceLine(frames[-1][0], int(frames[-1][1])) if frames else None,
    )


def _root_first(error: BaseException) -> list[BaseException]:
    """The chain of exceptions, including those that `raise ... from None` hides."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain[::-1]
