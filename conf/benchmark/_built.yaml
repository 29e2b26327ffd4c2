defaults: [_common, _self_]
builder: class          # how one data set becomes n_tasks tasks: class, permute or rotate
shuffle_classes: false  # before they are dealt out
degrees: null           # between one rotation and the next; unset, 180 / n_tasks
random_angles: false    # in place of that, draw each task's angle from 0 to 180 degrees
pad: 0                  # black pixels round each image
first_task_classes: null  # a first task of its own size: 50 in "B50 Inc10"
classes_per_task: ${tuned.classes_per_task}  # in each of the others: 10 there; auto: n_tasks equal tasks, or else five increments
class_order: null         # a list of classes, or a number that seeds NumPy's legacy permutation, such as 1993
