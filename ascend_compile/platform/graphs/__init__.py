"""Captures vLLM's FULL, PIECEWISE and breakable graphs, and keeps each replay safe.

`guard.GraphGuard` is the entry point. `full`, `piecewise` and `breakable` each take one kind of
graph, and `fusion` has a capture run fused, after a self-check on a `trial_batch`. `prompt_race` finds the
steps that are faster with no graph.

Suppose that a remote call replaces a weight. `visitors` notes the call. Before the next step, the guard has
`inputs` look at every weight, the ranks compare what they found, and all capture again.

With `check=true`, `step_check` and `fused_check` also compare each replay with a run outside the graph.
"""
