# A reference: an adapter for each task, so nothing is forgotten and nothing is shared.
_target_: perdure.methods.separate.Separate
fisher: false  # store each adapter's Fisher too, for `perdure merge --method fisher`
