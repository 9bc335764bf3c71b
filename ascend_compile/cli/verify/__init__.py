"""`ascend-compile verify`, which compares a level's logits with -O0's.

`command` runs `batches` on both engines, and `comparison` tells a fault from rounding. If a rule is wrong,
the command turns graphs and then rewrites off, by halves, until one is left. `text` names it, and
`reproducers` writes a script that shows it without the model.
"""
