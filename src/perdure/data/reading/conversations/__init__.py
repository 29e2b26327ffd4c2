"""Rows for a language model: their published forms, their turns, and the marks on their answers."""
