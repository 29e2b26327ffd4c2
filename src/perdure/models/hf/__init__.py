"""Hugging Face models: encoders under heads, and language models that answer in words."""
