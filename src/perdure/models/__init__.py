"""Backbones and their heads, in plain PyTorch."""
