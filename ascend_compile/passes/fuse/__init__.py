"""Rules that join our ops into larger ones. Each stands under `@fuse`, and fires only if a kernel fits.

- `rows` has the work on each token's row: `quantise(add_rms_norm(x, r, w))` becomes `norm_quant(x, r, w)`.
- `matmuls` joins a matmul to the collective or the transposes beside it.

Rules run in the order of their source, and the earlier one takes a node that two want.
"""
