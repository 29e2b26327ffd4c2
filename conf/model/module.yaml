# Your own nn.Module, as perdure.run(model=…) stores it.
_target_: perdure.models.module.OwnModule
name: null                # the folder of the stored module
classifier: auto          # the name of the linear layer that the heads replace, or none; auto takes the last, if it has an output for each class
trust_remote_code: false  # allow code that comes with the model to run
