import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shardbot_validator.cases.pieces import join, split
from shardbot_validator.cases.values import distinct, on_grid
from shardbot_validator.internals.dtensor import from_torch, to_torch
from shardbot_validator.protocol.placement import Mesh, parse

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)
shapes = st.lists(st.integers(1, 5), min_size=2, max_size=3)
meshes = st.sampled_from([(2,), (3,), (4,), (2, 2)])


@quick
@given(
    shapes,
    meshes,
    st.sampled_from(["P(sum)", "P(avg)", "P(max)", "P(min)"]),
    st.sampled_from(["hostile", "gentle", "whole"]),
    st.data(),
)
def test_pieces_join_to_exactly_the_tensor_that_was_split(shape, mesh, partial, shares, data):
    placements = parse(" ".join(data.draw(st.sampled_from(["R", "S(0)", "S(1)", partial])) for _ in mesh))
    tensor = distinct(shape, torch.float32, random.Random(0))
    wholes = join(split(tensor, placements, mesh, shares), placements, mesh)
    assert wholes
    assert all(torch.equal(whole, tensor) for whole in wholes)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_no_share_overflows_where_the_whole_does_not(ranks):
    tensor = torch.tensor([40960.0, -57344.0, -61440.0] * 8).half()
    [whole] = join(split(tensor, parse("P(sum)"), (ranks,), "gentle"), parse("P(sum)"), (ranks,))
    torch.testing.assert_close(whole, tensor)


def test_uneven_shards_follow_torch_chunk_and_may_be_empty():
    pieces = split(torch.arange(4), parse("S(0)"), (3,))
    assert [piece.tolist() for piece in pieces] == [[0, 1], [2, 3], []]


def test_a_strided_shard_interleaves_blocks():
    pieces = split(torch.arange(8), parse("SS(0,2) S(0)"), (2, 2))
    assert [piece.tolist() for piece in pieces] == [[0, 1], [4, 5], [2, 3], [6, 7]]


def test_hostile_shares_change_sign_and_gentle_ones_do_not():
    positive = distinct([20], torch.float32, random.Random(0), signed=False)
    hostile, gentle = (torch.stack(split(positive, parse("P(sum)"), (3,), s)) for s in ("hostile", "gentle"))
    assert (hostile < 0).any()
    assert (gentle > 0).all()


def test_replicas_that_disagree_are_both_returned():
    assert [whole.item() for whole in join([torch.tensor(1), torch.tensor(2)], parse("R"), (2,))] == [1, 2]


@pytest.mark.parametrize("text", ["R", "S(2)", "P(avg)", "SS(1,2)"])
def test_a_placement_reads_back_as_it_was_written(text):
    assert str(from_torch(to_torch(parse(text)[0]))) == text


@pytest.mark.parametrize(("kind", "copies"), [("inner", [[0, 1], [2, 3]]), ("outer", [[0, 2], [1, 3]])])
def test_a_sub_mesh_has_two_copies_in_the_world(kind, copies):
    mesh = Mesh((2,), kind)
    assert mesh.copies == copies
    assert [[mesh.position(rank) for rank in copy] for copy in copies] == [[0, 1], [0, 1]]


@quick
@given(st.lists(st.floats(-9, 9, width=32), min_size=1, max_size=40))
def test_the_grid_keeps_order_signs_and_ties(values):
    tensor = torch.tensor(values)
    moved = on_grid(tensor.where(tensor.abs() > 1e-30, 0))
    tensor = tensor.where(tensor.abs() > 1e-30, 0)
    assert torch.equal(moved.sign(), tensor.sign())
    assert torch.equal((moved[:, None] - moved).sign(), (tensor[:, None] - tensor).sign())
