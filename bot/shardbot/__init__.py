"""The merge gate for PyTorch DTensor sharding rules. Never imports torch."""
