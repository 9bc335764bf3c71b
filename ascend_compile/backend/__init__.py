"""The compiler, which does not know its front end.

`compiler.Compiler.compile` takes each `job.Job`, and gives a `program.Program`. For a piece or a segment:

1. It looks in the cache for a `compilation.Compilation`, which is plain data.
2. Failing that, `pipeline` runs the passes, in the order that `catalogue` gives the rules.
3. `checks/` tries each kernel. One that fails, or a pass that crashes (`crash`), joins the `setbacks`, and
   the piece compiles again without it. The ranks share their setbacks between attempts.

`hoisted` keeps the values that each step computes from weights. `dump` and `pass_recorder` write the dump.
"""
