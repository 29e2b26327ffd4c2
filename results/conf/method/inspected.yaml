# EWC++ that reports how well its penalty foretold the first task's drift. It needs results/ on PYTHONPATH.
defaults: [ewc_pp, _self_]
_target_: inspected.Inspected
