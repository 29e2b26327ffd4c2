defaults: [ewc_pp, _self_]
_target_: faults.Faulty
fault: none
task: perm2
start: 10
steps: 1
rank: 0
notes: null
