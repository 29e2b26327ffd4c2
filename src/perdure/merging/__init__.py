"""Merging LoRA adapters by their updates Δ = s·B·A, in plain PyTorch and without the base model."""
