"""What stands between our kernels and a user's tokens.

| When | Module | Compares |
|---|---|---|
| Each start | `checker`, through `trial` | A kernel's results with those of the nodes that it replaces |
| Each start | `speeds`, through `race` | Their times, in each band of batches and over all ranks |
| Each start | `forward` | A fused forward with the unfused one, at every fence |
| `check=true` | `replay`, with `choices` | Each replay with a run outside the graph |
| `doctor` | `survey` | Every kernel with its op's reference |

`Checker.check` is the entry point. When `add_rms_norm` is lowered, `cases` stores its layouts and both
graphs for any batch. It runs between `guards` at each captured size, and `generated` adds what a generated
kernel needs. If it differs at any, the compiler goes on without it.
"""
