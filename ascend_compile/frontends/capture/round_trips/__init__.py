"""The rule `merge_collectives` under sequence parallelism, for batches too small to gain from sharing rows.

A *round trip* is a reduce-scatter, some row-wise ops on this rank's *shard* of the rows, and a gather. One
all-reduce and the same ops on all rows give that result with one collective. Each shard then has a *twin*,
which holds all ranks' rows:

    x = reduce_scatter(partial)                     all_reduce_(partial)
    y, residual = add_norm(x, residual)      ->     y_twin, residual_twin = add_norm(partial, residual_twin)
    gathered = all_gather(y)                        gathered = y_twin

The residual's twin goes on to the next layer, so only the first layer has to gather it.

`row_steps` says which steps are row-wise, `finding` finds a record's round trips, and `rewriting` gives the
steps without them. The model's Python still follows the old record, and `meeting` keeps its ranks together.
"""
