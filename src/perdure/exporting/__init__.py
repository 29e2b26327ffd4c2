"""`perdure export`: a run's model in the formats of PEFT and transformers."""
