"""Every rule, in the order that they run. Where two want the same node, the earlier one takes it."""

from ascend_compile.passes import collectives, fusions, lift_activations, lift_matmuls, lift_norms, lift_rope

RULES = (
    lift_norms.rms_norm_op,
    lift_norms.rms_norm_arithmetic,
    lift_norms.add_rms_norm_op,
    lift_norms.layer_norm_op,
    lift_rope.rope_op,
    lift_rope.rope_by_columns,
    lift_rope.rope_by_pairs,
    lift_activations.swiglu_op,
    lift_activations.swiglu_arithmetic,
    lift_activations.geglu_arithmetic,
    lift_matmuls.linear_op,
    lift_matmuls.linear_arithmetic,
    lift_matmuls.quantise_op,
    fusions.add_rms_norm,
    fusions.add_layer_norm,
    fusions.qk_norm_rope,
    fusions.norm_quant,
    fusions.norm_cast,
    fusions.swiglu_quant,
    fusions.scale_add,
    collectives.matmul_all_reduce,
    collectives.matmul_reduce_scatter,
    collectives.all_gather_matmul,
    fusions.pack_weights,
)

LEVELS = {"noops": 1, **{rule.name: rule.level for rule in RULES}, "fold_weights": 1, "plan_memory": 3}
"""Each name that `disable` takes, and the level that turns it on. Three are whole-graph passes."""
