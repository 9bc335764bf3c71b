"""What stands between our kernels and a user's tokens.

| When | Module | Compares |
|---|---|---|
| Each start | `checker`, through `trial` | A kernel with the nodes that it replaces, for results and speed |
| Each start | `forward` | A fused forward with the unfused one, at every fence |
| `check=true` | `replay`, with `choices` | Each replay with a run outside the graph |
| `doctor` | `survey` | Every kernel with its op's reference |

`Checker.check` is the entry point. When `add_rms_norm` is lowered, `cases` stores its layouts at a few batch
sizes (`generated_cases` for a generated kernel). If it differs at any, the compiler goes on without it.
"""
