"""Context parallel's load balancers: a sequence comes back as it was, and a block mask follows its tokens."""

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.cases.subjects.ring_attention import AS_IN_A_NEW_PROCESS, MESHES, random_operands
from shardbot_validator.protocol.placement import Mesh

_BALANCERS = ("no", "head-tail", "per-document", "round-robin")
_DOCUMENTS = ([[4]], [[1, 3]], [[1, 2, 1]], [[2, 1, 1], [1, 3]], [[1, 1, 1, 1], [4], [3, 1]])
"""For each sample of a batch, or for all, the quarters of the sequence that each document takes."""
_MASKS = {
    "causal": "q >= k",
    "documents": "(q >= k) & (document[b, q] == document[b, k])",
    "window": "(q - k).abs() <= {length} // 4",
}

_FLEX = '''
def uncompiled():
    """Compiling the block mask would need a C++ compiler."""
    return patch.object(torch, "compile", lambda function, **options: function)


class Attention(nn.Module):
    """Flex attention, which has no gradient on the CPU. A score counts if its block does, and its mask allows it."""

    def forward(self, query, key, value, mask):
        rows, columns = mask.BLOCK_SIZE
        blocks = mask.to_dense().bool().repeat_interleave(rows, 2).repeat_interleave(columns, 3)
        allowed = create_mask(mask.mask_mod, *blocks.shape, "cpu")
        return nn.functional.scaled_dot_product_attention(query, key, value, allowed & blocks)
'''


def _lengths(documents: list[list[int]], length: int) -> list[list[int]]:
    return [[quarters * length // 4 for quarters in sample] for sample in documents]


def _block_mask(mask: str, documents: list[list[int]], length: int, block: int | tuple[int, int]) -> list[str]:
    numbered = "torch.stack([torch.repeat_interleave(torch.tensor(own)) for own in {}])"
    allows = f"lambda b, h, q, k: {_MASKS[mask].format(length=length)}"
    return [
        *[f"document = {numbered.format(_lengths(documents, length))}"] * (mask == "documents"),
        f"mask = create_block_mask({allows}, {len(documents)}, 1, {length}, {length}, 'cpu', {block})",
    ]


def _balancer(name: str, documents: list[list[int]], length: int, ranks: int) -> str:
    return {
        "no": "None",
        "head-tail": f"_HeadTailLoadBalancer({length}, {ranks}, 'cpu')",
        "per-document": f"_PerDocumentHeadTailLoadBalancer({_lengths(documents, length)}, {ranks}, 'cpu')",
        "round-robin": "_PTRRLoadBalancer(mask, mesh.size())",
    }[name]


def _round_trip(
    balancer: str,
    mesh: Mesh,
    documents: list[list[int]],
    batch: int,
    stretch: int,
    dims: tuple[int, int],
    way: str,
) -> Written | None:
    """`dims` are those between the batch and the sequence, and those after it."""
    length, dim = 8 * mesh.size * stretch, 1 + dims[0]
    is_per_sample = len(documents) > 1 and balancer in _BALANCERS[2:]
    shape = (len(documents) if is_per_sample else batch, *[2] * dims[0], length, *[3] * dims[1])
    making = (f"a = torch.arange(torch.Size({shape}).numel()).reshape({shape})", f"positions = torch.arange({length})")
    if way in ("context", "context, not restored"):
        if balancer not in _BALANCERS[:2]:
            return None
        kept = ", no_restore_buffers={a}" * (way != "context")
        lines = [
            f"_cp_options.enable_load_balance = {balancer != 'no'}",
            f"with context_parallel(mesh, buffers=[a, positions], buffer_seq_dims=[{dim}, 0]{kept}):",
            f"    [back] = context_parallel_unshard(mesh, [a], [{dim}])",
            f"return back, positions, {f'context_parallel_unshard(mesh, [a], [{dim}])[0]' if kept else 'a'}",
        ]
        expected = "return a, positions, a"
    else:
        lines = _block_mask("documents", documents[: shape[0]], length, 2) if balancer == "round-robin" else []
        lines.append(f"balancer = {_balancer(balancer, documents, length, mesh.size)}")
        sharding = {
            "list": f"piece, other = _context_parallel_shard(mesh, [a, -a.movedim({dim}, 1)], [{dim}, 1], balancer)",
            "dict": f"[piece] = _context_parallel_shard(mesh, {{'a': a}}, {{'a': {dim}}}, balancer).values()",
            "positions": f"piece, mine = _context_parallel_shard(mesh, [a, positions], [{dim}, 0], balancer)",
        }
        returned, expected = {
            "list": (f"mesh, [piece, other], [{dim}, 1], balancer)", f"return a, -a.movedim({dim}, 1)"),
            "dict": (f"mesh, [piece], [{dim}], balancer)", "return [a]"),
            "positions": (
                f"mesh, [piece], [{dim}], balancer), torch.equal(piece, a.index_select({dim}, mine))",
                "return a, True",
            ),
        }[way]
        if way == "positions" and is_per_sample:
            return None
        lines += [AS_IN_A_NEW_PROCESS, sharding[way], f"return [*context_parallel_unshard({returned}]"]
    title = f"round trip with {balancer} balancing"
    return Program(inputs={}, body=(*making, *lines), twin=(*making, expected), title=title, in_rule=(0, 0)), mesh, []


def _flex(
    balancer: str, mesh: Mesh, mask: str, documents: list[list[int]], block: int | tuple[int, int], by_name: bool
) -> Written | None:
    if balancer == "round-robin" and not isinstance(block, int):
        return None
    length, batch = mesh.size * (128 if block == 128 else 8), max(2, len(documents))
    making = [*random_operands([(batch, 2, length, 2)] * 4), *_block_mask(mask, documents, length, block)]
    attending = (
        "leaves = [own.requires_grad_() for own in (q, k, v)]",
        f"out = attention({'q, key=k, value=v, mask=mask' if by_name else 'q, k, v, mask'})",
        "results = [out, *torch.autograd.grad(out, leaves, g)]",
    )
    body = (
        *making,
        f"balancer = {_balancer(balancer, documents, length, mesh.size)}",
        AS_IN_A_NEW_PROCESS,
        "with uncompiled():",
        "    q, k, v, g, mask = _context_parallel_shard(mesh, [q, k, v, g, mask], [2] * 5, balancer)",
        "attention = parallelize_module(Attention(), mesh, _ContextParallel(2, _ContextParallel.AttentionType.FLEX))",
        *attending,
        "return [*context_parallel_unshard(mesh, results, [2] * 4, balancer)]",
    )
    twin = (*making, "attention = Attention()", *attending, "return results")
    title = f"flex attention with {balancer} balancing"
    return Program(inputs={}, body=body, twin=twin, prelude=_FLEX, title=title, in_rule=(0, 0)), mesh, []


LOAD_BALANCERS = Recipe(
    {
        "balancer": _BALANCERS,
        "mesh": MESHES,
        "documents": _DOCUMENTS,
        "batch": (1, 2),
        "stretch": (1, 2),
        "dims": ((0, 0), (0, 1), (1, 1), (2, 0)),
        "way": ("dict", "list", "positions", "context", "context, not restored"),
    },
    _round_trip,
)
FLEX_ATTENTION = Recipe(
    {
        "balancer": _BALANCERS,
        "mesh": MESHES,
        "mask": tuple(_MASKS),
        "documents": _DOCUMENTS,
        "block": (2, 4, (4, 2), 128),
        "by_name": (False, True),
    },
    _flex,
)
