# EWC++ that reports how well its penalty foretold the first task's drift. It needs results/ on PYTHONPATH.
defaults: [ewc_pp, _self_]
_target_: inspected.Inspected
strength: 15.0
every: 10
directions: 16
shrinkage: 0.0
