"""Running cases: rank simulation, comparison, the oracle, shrinking and confirmation."""
