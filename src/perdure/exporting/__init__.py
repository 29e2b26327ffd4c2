"""`perdure export`: a run's model in the formats of ONNX, PEFT, transformers and sentence-transformers."""
