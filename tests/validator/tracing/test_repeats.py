from shardbot_validator.tracing.repeats import Allowance, Kind


def noted(allowance, calls, *, elements=1, has_indices=False):
    kind = Kind("", "", elements, has_indices)
    return [kind.made for kind.made in range(1, calls + 1) if allowance.take(kind)]


def test_a_long_run_is_sampled_ever_more_thinly_and_batches_of_indices_less_so():
    allowance = Allowance()
    assert noted(allowance, 2000) == [*range(1, 258), 512, 1024]
    assert noted(allowance, 20) == [1, 2, 4, 8, 16]
    assert noted(allowance, 200, has_indices=True) == [*range(1, 65), 128]


def test_repeats_of_large_tensors_stop_and_a_first_call_is_still_noted():
    allowance = Allowance()
    assert noted(allowance, 100, elements=1 << 26) == [1, 2, 3, 4, 8]
    assert noted(allowance, 100, elements=1 << 26) == [1]
