"""FBGEMM's training and inference modules, unpatched."""
