"""Runs a model's own Python, op by op, to record it or to launch something else in its place.

`follower.Follower` is the dispatch mode that both runs share, and `follower.fence` marks a call that it
cannot see into. For `y = silu(x); attention(y * x)`:

- `rehearsal` runs both ops, and records that only the product reaches the fence.
- `guided` runs neither. Python gets `stand_ins`, which have a layout and no memory. At the fence the compiled
  segment runs, and the product's stand-in takes its result. Any other call than the record's costs fusion.

`ordering` notices a wait between streams that we missed, and `pointers` a kernel that may write anywhere.
`tails` makes one collective of the two that end a MoE layer.
"""
