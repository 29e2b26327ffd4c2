# Adapt the backbone to the first task, then freeze it. For closed-form heads.
_target_: perdure.methods.first_task.FirstTask
