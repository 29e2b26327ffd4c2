"""`perdure check`: tiny random models on this machine's devices, held against its CPU."""
