"""Reports that only the page needs."""

from shardbot_validator.protocol.report.grid import Cell
from tests.render.reports import finding, op, report

PLACEMENTS = ["R", *(f"S({dim})" for dim in range(6)), *(f"P({name})" for name in ("avg", "max", "min", "sum"))]


def large_grid():
    """Taller than a window and wider than a phone, with a fault in its last cell."""
    grid = [
        Cell(inputs=[a, b, c], outputs=c, status="correct")
        for a in PLACEMENTS[:4]
        for b in PLACEMENTS
        for c in PLACEMENTS
    ]
    fault = finding(op="aten.addmm.default", rule="S(2), P(sum), P(sum) -> P(sum)", change="existing", blocking=False)
    row = op("aten.addmm.default", grid=grid, incorrect=1, base=None, input_names=["self", "mat1", "mat2"])
    return report(fault, ops=[row, *(op(f"aten.operator_{number}.default", grid=[]) for number in range(40))])
