"""The lookup in plain PyTorch."""
