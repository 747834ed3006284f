"""The merge gate for PyTorch DTensor. Never imports torch."""
