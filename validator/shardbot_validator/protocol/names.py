"""How aten overloads are related by name."""


def packet(op: str) -> str:
    """`aten.add_` for `aten.add_.Tensor`."""
    return op.rpartition(".")[0]


def family(op: str) -> str:
    """`add` for `aten.add.Tensor`, `aten.add_.Scalar`, `aten._foreach_add.List` and `prims.add.default`."""
    name = op.split(".")[1].removeprefix("_foreach_")
    if name.startswith("__i") and name.endswith("__"):
        name = name[3:]
    return name.strip("_").removesuffix("_functional")


def is_torchs(op: str) -> bool:
    return op.startswith(("aten.", "prims."))


def is_backward(op: str) -> bool:
    """Whether it follows torch's conventions for a backward op. A library's need not, whatever its name."""
    return is_torchs(op) and "backward" in op
