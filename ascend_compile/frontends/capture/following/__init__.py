"""Runs a model's own Python, op by op, to record it or to launch something else in its place.

`follower.Follower` is the dispatch mode that both runs share, and `follower.fence` marks a call that it
cannot see into. For `y = silu(x); attention(y * x)`:

- `rehearsal` runs both ops, and records that only the product reaches the fence.
- `guided` runs neither. Python gets `stand_ins`, which have a layout and no memory. At the fence the compiled
  segment runs, and the product's stand-in takes its result. Any other call than the record's costs fusion.

`ordering` notices a wait between streams that we missed, and `pointers` a kernel that may write anywhere.
`tails` makes one collective of the two that end a MoE layer.

A record only suggests what a capture will do. Each guess has a check, with or without the self-check:

- A size that was not rehearsed has the predicted layouts. Each op's meta kernel must agree.
- The capture makes the same calls. Each is compared with the record, where 0, 0.0, -0.0 and False all differ.
- An op writes only what it says. Only listed ops are trusted, and any other writes all that it is given.
- What the layers compute once does not change. Fences must take the same memory as in the rehearsal.
- Python keeps no tensor that is fused away. One that outlives the rehearsal, or whose address or storage is
  read, stays real, and a capture must end with no stand-in alive.
- No unseen code reads such a tensor. The read raises an error, which ends that capture.
- We see each call that orders streams. If two share a tensor with no such call between, we refuse the record.
"""
