"""Running cases: rank simulation, comparison, missing rules, shrinking and confirmation."""
