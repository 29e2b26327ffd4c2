"""The formulas of the scores: of a matrix, of a class-incremental run, and of a generated answer."""
