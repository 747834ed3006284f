"""A small test file built like PyTorch's `test_dtensor_ops.py`, and edits to DTensor that flip its entries."""

from string import Template

TEST_FILE = "test/distributed/tensor/test_dtensor_ops.py"
TENSOR_OPS = "torch/distributed/tensor/_ops/_tensor_ops.py"

_FILE = Template('''\
import itertools
import unittest

import torch
import torch.distributed as dist
from torch.distributed._local_tensor import LocalTensorMode
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.common_device_type import instantiate_device_type_tests, ops
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import TestCase, run_tests
$helpers

RANKS = 2
NAMES = {"abs", "cos", "empty_like", "exp", "masked_scatter", "mm", "neg", "put", "renorm", "sin"}
OPS = [op for op in op_db if op.full_name in NAMES]

dtensor_fails = {
    # Uninitialized values cannot be compared.
    skip("empty_like"),
}

dtensor_fails_no_strategy = {
    xfail("masked_scatter"),
    xfail("put"),
    xfail("renorm"),
}

ops_unbacked_dtensor_dde = {
    xfail("masked_scatter"),
}


class OpTest(TestCase):
    def setUp(self):
        super().setUp()
        dist.init_process_group("fake", rank=0, world_size=RANKS)
        self.addCleanup(dist.destroy_process_group)

    def cases(self, op, dtype):
        """The first sample that has a dim to shard: replicated, then with its input sharded."""
        mesh = init_device_mesh("cpu", (RANKS,))
        samples = op.sample_inputs("cpu", dtype)
        sample = next(s for s in samples if s.input.ndim and s.input.size(0) >= RANKS)
        plain = [sample.input, *sample.args]
        for first in (Replicate(), Shard(0)):
            placements = itertools.chain([first], itertools.repeat(Replicate()))
            yield plain, [
                distribute_tensor(x, mesh, [placement], src_data_rank=None) if torch.is_tensor(x) else x
                for x, placement in zip(plain, placements)
            ]


class TestLocalDTensorOps(OpTest):
    @ops(OPS, allowed_dtypes=(torch.float,))
    @skipOps(${local}dtensor_fails | dtensor_fails_no_strategy)
    def test_dtensor_op_db(self, dtype, op):
        with LocalTensorMode(RANKS):
            for plain, distributed in self.cases(op, dtype):
                self.assertEqual(op.op(*distributed).full_tensor(), op.op(*plain))


class TestUnbackedDTensorOps(OpTest):
    @ops(OPS, allowed_dtypes=(torch.float,))
    @skipOps(${unbacked} | ops_unbacked_dtensor_dde | dtensor_fails_no_strategy)
    def test_unbacked_dtensor_op_db(self, dtype, op):
        for _, distributed in self.cases(op, dtype):
            for tensor in filter(torch.is_tensor, distributed):
                for dim in range(tensor.ndim):
                    if tensor.size(dim) > 1:
                        torch._dynamo.decorators.mark_unbacked(tensor, dim)
            torch._dynamo.reset()
            torch.compile(lambda *args: op.op(*args), backend="eager", fullgraph=True)(*distributed)


instantiate_device_type_tests(TestLocalDTensorOps, globals(), only_for=("cpu",))
instantiate_device_type_tests(TestUnbackedDTensorOps, globals(), only_for=("cpu",))

if __name__ == "__main__":
    run_tests()
''')

_FORMS = {
    # Its helpers are its own, they put their marks on the OpInfos themselves, and an unknown op is an error.
    "older": {
        "helpers": """\
from torch.testing._internal.opinfo.core import DecorateInfo


def xfail(name, variant=""):
    return name, variant, unittest.expectedFailure


def skip(name, variant=""):
    return name, variant, unittest.skip("listed")


def skipOps(opinfos, class_name, method_name, entries):
    by_name = {(op.name, op.variant_test_name): op for op in opinfos}
    for name, variant, mark in entries:
        by_name[name, variant].decorators += (DecorateInfo(mark, class_name, method_name),)
    return lambda test: test
""",
        "local": 'op_db, "TestLocalDTensorOps", "test_dtensor_op_db", ',
        "unbacked": 'op_db, "TestUnbackedDTensorOps", "test_unbacked_dtensor_op_db", dtensor_fails',
    },
    "newer": {
        "helpers": """\
from torch.testing._internal.common_device_type import skip, skipOps, xfail
from torch.testing._internal.common_ops_unbacked import ops_dde_xfail, ops_unbacked_skip
""",
        "local": "",
        "unbacked": "ops_dde_xfail | ops_unbacked_skip",
    },
}


def sample_text(form="newer"):
    return _FILE.substitute(_FORMS[form])


def add_test_file(checkout, form="newer"):
    checkout.write(TEST_FILE, sample_text(form))


def add_replicating_strategy(checkout, overload):
    strategy = f"""

@register_single_dim_strategy([torch.ops.{overload}], schema_info=RuntimeSchemaInfo(1))
def replicate_{overload.split(".")[1]}(op, args_schema, kwargs_schema):
    return []
"""
    checkout.write(TENSOR_OPS, (checkout.root / TENSOR_OPS).read_text() + strategy)


def flip_xfails(checkout):
    """`put` gains a strategy and so passes unexpectedly; `mm` can no longer be sharded on an unbacked size."""
    add_replicating_strategy(checkout, "aten.put.default")
    matrix_ops = "torch/distributed/tensor/_ops/_matrix_ops.py"
    checkout.edit(matrix_ops, "(aten.mm.default, allow_unbacked_sharding=True)", "(aten.mm.default)")
