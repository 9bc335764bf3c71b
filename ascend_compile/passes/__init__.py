"""The rewrites of an ATen graph. `backend/pipeline.py` runs them in this order.

    cleanup/   removes what changes nothing
    lift/      recognises our ops, however the model spells them
    fuse/      joins our ops into larger ones
    lower      puts a device's kernel in each op's place, or else the original nodes
    folds, cat_in_place, plan_memory      save launches and memory in what is left

A `rule` only proposes, with the help of `matching`. For `rms_norm(x + r, w)` it proposes `add_rms_norm`, and
`driver.apply` asks `aliasing` whether anything else reads the parts or writes in between, and then edits.
A refusal becomes a remark, which `pricing` gives a cost.
"""
