"""Tasks that load one of PyTorch's OpInfo test files, read its marks and run its tests."""
