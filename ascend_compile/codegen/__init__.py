"""Writes one kernel for a run of small ops that treat each token by itself.

`rewrite.generate` is the pass. Take `x * sigmoid(gate)`, which is two launches:

1. `group` gathers the neighbouring launches that have a `meaning`, from `torch_ops` or `fused_ops`.
2. Through `reader`, each meaning adds steps to a `builder`: load a row of each, sigmoid, multiply.
3. That gives a `program.RowProgram`, which is plain data, and knows nothing of the batch or the chip.
4. The graph gets one call of `call.ROWS`, with the program as an argument. `triton/` runs it.

`formulas` has the norms, activations, RoPE and quantisers that several meanings share. `routed` finds
the kernels that may stop at the rows which a rank's experts were given.
"""
