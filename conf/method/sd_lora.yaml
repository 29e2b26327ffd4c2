# SD-LoRA: a new adapter for each task, while only the magnitudes of the earlier ones go on training.
_target_: perdure.methods.sd_lora.MagnitudeDirectionLoRA
