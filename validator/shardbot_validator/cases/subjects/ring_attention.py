"""Context parallel's ring attention: its output and gradients, put together again, equal plain attention's."""

from shardbot_validator.cases.programs import Program
from shardbot_validator.cases.stand_ins import CUDNN, EFFICIENT, FLASH, kernels_source
from shardbot_validator.cases.subjects import common
from shardbot_validator.cases.subjects.common import keywords
from shardbot_validator.cases.subjects.recipes import Recipe, Written
from shardbot_validator.protocol.placement import Mesh

MESHES = (*common.LINES[:2], Mesh((2,), "outer"))
AS_IN_A_NEW_PROCESS = "_cp_options.enable_load_balance = True"
"""An earlier case may have changed it for good."""
_KERNELS = {"flash": FLASH, "efficient": EFFICIENT, "cuDNN": CUDNN}
_EFFICIENT_ROWS = 64
"""That kernel pads its log-sum-exp to 32 rows, which the ring cannot merge. A balanced ring takes half a piece."""

_ON_CUDA = '''
def picking(kernel):
    """As on CUDA. The CPU picks a kernel that context parallel does not know."""

    def scaled_dot_product_attention(query, key, value, **options):
        return kernel(query, key, value{more}, **options)[0]

    return patch.object(nn.functional, "scaled_dot_product_attention", scaled_dot_product_attention)


class Attention(nn.Module):
    def forward(self, *args, **kwargs):
        return nn.functional.scaled_dot_product_attention(*args, **kwargs)
'''


def random_operands(shapes: list[tuple[int, ...]], dtype: str = "float32") -> tuple[str, ...]:
    """Lines that make the queries, keys, values and the output's gradient, alike on every rank."""
    cast = f".to(torch.{dtype})" * (dtype != "float32")
    return "torch.manual_seed(0)", f"q, k, v, g = (torch.randn(shape){cast} for shape in {shapes})"


def _attending(function: str, options: str, *, by_name: bool, trains: bool) -> list[str]:
    operands = "query=leaves[0], key=leaves[1], value=leaves[2]" if by_name else "*leaves"
    return [
        f"leaves = [own.clone(){'.requires_grad_()' * trains} for own in (q, k, v)]",
        f"out = {function}({operands}{options})",
        f"results = [out{', *torch.autograd.grad(out, leaves, g)' * trains}]",
    ]


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _in_the_context(attending: list[str], balanced: bool) -> list[str]:
    return [
        f"_cp_options.enable_load_balance = {balanced}",
        "with context_parallel(mesh, buffers=[q, k, v, g], buffer_seq_dims=[2] * 4):",
        *_indented(attending),
        "results = context_parallel_unshard(mesh, results, [2] * len(results))",
    ]


def _in_a_module(attending: list[str], balanced: bool) -> list[str]:
    balancer = "_HeadTailLoadBalancer(q.shape[2], mesh.size(), 'cpu')" if balanced else None
    return [
        AS_IN_A_NEW_PROCESS,
        f"balancer, whole = {balancer}, (q, k, v)",
        "q, k, v, g = _context_parallel_shard(mesh, [q, k, v, g], [2] * 4, balancer)",
        "attention = parallelize_module(Attention(), mesh, _ContextParallel(2, _ContextParallel.AttentionType.SDPA))",
        "_enable_context_parallel_dispatcher()",
        "try:",
        *_indented(attending),
        "finally:",
        "    _disable_context_parallel_dispatcher()",
        "results, (q, k, v) = context_parallel_unshard(mesh, results, [2] * len(results), balancer), whole",
    ]


def _write(
    kernel: str,
    mesh: Mesh,
    mask: str,
    rotation: str,
    as_module: bool,
    rows: int,
    heads: tuple[int, int],
    batch: int,
    scale: float | None,
    dtype: str,
    extra: str | None,
) -> Written | None:
    is_causal, balanced, trains = mask != "none", mask == "balanced", extra != "inference"
    if kernel == "efficient":
        rows, heads = _EFFICIENT_ROWS, (heads[1], heads[1])
    if (balanced and as_module and rows % 2) or (is_causal and extra == "longer keys"):
        return None
    queries = rows * mesh.size
    keys, value_width = queries * (1 + (extra == "longer keys")), 2 if kernel == "flash" else 3
    shapes = [(heads[0], queries, 2), (heads[1], keys, 2), (heads[1], keys, value_width)]
    operands = random_operands([(batch, *own) for own in [*shapes, (heads[0], queries, value_width)]], dtype)
    options, plain = keywords(is_causal=is_causal, scale=scale), "nn.functional.scaled_dot_product_attention"
    attending = _attending("attention" if as_module else plain, options, by_name=extra == "keywords", trains=trains)
    lines = (_in_a_module if as_module else _in_the_context)(attending, balanced)
    if afterwards := extra in ("then by heads", "then by rows"):
        placing = f"distribute_tensor(own, mesh, [Shard({1 if extra == 'then by heads' else 2})], src_data_rank=None)"
        lines.append(f"results.append({plain}(*({placing} for own in (q, k, v)){options}).full_tensor())")
        if extra == "then by heads" and heads[1] % mesh.size:
            return None
    op = _KERNELS[kernel]
    on_cuda = _ON_CUDA.format(more="" if kernel == "flash" else ", None, query.requires_grad")
    program = Program(
        inputs={},
        body=(
            *operands,
            f"set_rotate_method({rotation!r})",
            f"with picking(aten.{op}):",
            *_indented(lines),
            "return [*results]",
        ),
        twin=(
            *operands,
            *_attending(plain, options + keywords(enable_gqa=True), by_name=False, trains=trains),
            f"return [*results{', out' * afterwards}]",
        ),
        prelude=f"{kernels_source(op, f'{op}_backward')}\n\n{on_cuda}",
        title=f"{kernel} attention" + (", then without context parallel" if afterwards else ""),
        in_rule=(0, 0),
    )
    return program, mesh, []


RING_ATTENTION = Recipe(
    {
        "kernel": tuple(_KERNELS),
        "mesh": MESHES,
        "mask": ("balanced", "causal", "none"),
        "rotation": ("allgather", "alltoall"),
        "as_module": (False, True),
        "rows": (2, 4, 3),
        "heads": ((1, 1), (2, 2), (4, 2)),
        "batch": (1, 2),
        "scale": (None, 0.25),
        "dtype": ("float32", "bfloat16"),
        "extra": (None, "keywords", "inference", "longer keys", "then by heads", "then by rows"),
    },
    _write,
)
