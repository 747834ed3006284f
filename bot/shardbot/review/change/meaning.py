"""Strips a syntax tree of what cannot change a result: docstrings, annotations, the text of messages, and log lines."""

import ast
import re

_WRITES_A_LINE = re.compile(
    r"print|\w*warn(ing)?_once|warnings\.warn|(.*\.)?_?(\w*logger|log|logging)\.(debug|info|warning|error|exception|log)",
    re.IGNORECASE,
)
_CHANGES_ITS_OBJECT = re.compile(r"next|.*\.(pop\w*|append|add|remove|update|clear|extend|insert|setdefault|wait|\w+_)")
_MESSAGE_POSITIONS = {"torch._check": 1, "torch._assert": 1, "torch._check_value": 1, "torch._check_index": 1}


def _is_text(node: ast.AST) -> bool:
    """A docstring, or the `...` of a stub."""
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _has_effects(node: ast.AST) -> bool:
    return any(
        isinstance(part, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
        or (isinstance(part, ast.Call) and _CHANGES_ITS_OBJECT.fullmatch(ast.unparse(part.func)))
        for part in ast.walk(node)
    )


def _is_prose(node: ast.expr | None) -> bool:
    if isinstance(node, ast.BinOp):
        return _is_prose(node.left) or _is_prose(node.right)
    return isinstance(node, ast.JoinedStr) or (isinstance(node, ast.Constant) and isinstance(node.value, str))


class _Stripper(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        call = node.value
        is_a_log_line = isinstance(call, ast.Call) and _WRITES_A_LINE.fullmatch(ast.unparse(call.func))
        return None if _is_text(node) or (is_a_log_line and not _has_effects(node)) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt] | None:
        self.generic_visit(node)
        test = ast.unparse(node.test)
        if test.endswith("TYPE_CHECKING") and test.replace(".", "").isidentifier():
            return node.orelse
        return node if node.body or node.orelse or _has_effects(node.test) else None

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        if isinstance(node.exc, ast.Call) and re.search("(Error|Exception)$", ast.unparse(node.exc.func)):
            node.exc = node.exc.func
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.msg = None
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = ast.unparse(node.func) if isinstance(node.func, ast.Name | ast.Attribute) else ""
        node.args = node.args[: _MESSAGE_POSITIONS.get(name)]
        if name.lstrip("_").startswith("raise_"):
            node.args = [argument for argument in node.args if not _is_prose(argument)]
        return node.args[1] if name in ("cast", "typing.cast") and node.args[1:] else node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """One with no value stays: in a class, it is a field."""
        self.generic_visit(node)
        node.annotation = ast.Constant(...)
        return ast.copy_location(ast.Assign([node.target], node.value), node) if node.value else node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        passes = [own for own in node.body if isinstance(own, ast.Pass)]
        self.generic_visit(node)
        node.body = node.body or [*passes]  # A method that does nothing may override one that does.
        read = {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}
        read |= {name for part in ast.walk(node) if isinstance(part, ast.Global | ast.Nonlocal) for name in part.names}
        return _Leftovers(read).generic_visit(node)


class _Leftovers(ast.NodeTransformer):
    """Within a function: bare annotations, and texts that only a message was made from."""

    def __init__(self, read: set[str]) -> None:
        self._read = read

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        return None

    def visit_Assign(self, node: ast.Assign | ast.AugAssign) -> ast.AST | None:
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        is_unread = all(isinstance(target, ast.Name) and target.id not in self._read for target in targets)
        return None if is_unread and _is_prose(node.value) and not _has_effects(node.value) else node

    visit_AugAssign = visit_Assign


def stripped(module: ast.Module) -> ast.Module:
    _Stripper().visit(module)
    return module
