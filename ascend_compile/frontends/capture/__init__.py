"""The front end that fuses a forward as it is captured, with no torch.compile.

`fuser.CaptureFuser.plan` is the entry point. Take a forward that runs `attention(silu(a) * b)`:

1. `sampling` picks a few capture sizes, and `following/rehearsal` makes a `record` of each.
2. `trust` says that `silu` and `mul` are steps, and that attention is a fence.
3. `generalising` finds which numbers follow the batch, and `shape_rules` confirms them for other sizes.
4. `script` cuts the record at the fence. `segment_job` hands `silu(a) * b` to the compiler.
5. In the capture, `following/guided` holds both ops back, and launches one SwiGLU before attention.

`forward_check` compares the plans with the model before that.
`merging` decides which collectives become one, such as the `round_trips` of sequence parallelism.
`leftovers` names the launches that stay inside opaque ops.
"""
