defaults: [_common, _self_]
builder: class          # how one data set becomes n_tasks tasks: class divides its classes, permute shuffles its pixels, rotate turns its images
shuffle_classes: false  # shuffle the classes before they are divided among the tasks
degrees: null           # the angle between one task's rotation and the next; unset, 180 / n_tasks
random_angles: false    # draw each task's angle at random from 0 to 180 degrees, in place of equal steps
pad: 0                  # black pixels to add on each side of an image
first_task_classes: null  # classes in the first task, such as the 50 of "B50 Inc10"; unset, as many as in the others
classes_per_task: ${tuned.classes_per_task}  # classes in each later task, such as the 10 of "B50 Inc10"; auto makes n_tasks equal tasks, or else five increments
class_order: null         # the order of the classes: a list, or a number such as 1993 that seeds NumPy's legacy permutation
