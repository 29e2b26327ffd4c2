# The objective that the data's columns call for, which for labels, numbers, responses and plain text is supervised.
_target_: perdure.objectives.supervised.Supervised
