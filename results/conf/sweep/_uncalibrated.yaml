# @package _global_
# The Kronecker Fisher that these figures were measured with: an unshrunk moving average, under a fixed strength.
method: {every: 10, decay: 0.999, directions: 16, shrinkage: 0.0, calibrate: false}
train: {auto_sees_earlier_tasks: false}
tuned:
  ewc_pp: {kronecker: 100.0}
  ewc: {kronecker: 100.0}
  online_ewc: {kronecker: 100.0}
