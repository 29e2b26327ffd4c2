defaults: [_common, _self_]
builder: class          # how one data set becomes n_tasks tasks: class, permute or rotate
shuffle_classes: false  # before they are dealt out
degrees: null           # between one rotation and the next; unset, 180 / n_tasks
pad: 0                  # black pixels round each image
