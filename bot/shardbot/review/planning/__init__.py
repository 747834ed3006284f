"""From subjects and their names to cases: samples, plans, and the budget that chooses among them."""
