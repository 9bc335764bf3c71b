"""What would make a missed rule fire, for the reasons where that is known."""

import re

_BY_REASON = {
    r"needs self_check=true": "Set self_check=true: this kernel is used once it has passed on your device.",
    r"failed its self-check": "Run `ascend-compile doctor`, and check that torch_npu matches your CANN.",
    r"VLLM_BATCH_INVARIANT": "Unset VLLM_BATCH_INVARIANT, if results may depend on the batch.",
    r"vector buffer is": "A larger --tensor-parallel-size leaves each rank fewer heads.",
    r"the last dimension is \d+, and must be at most": (
        "A larger --tensor-parallel-size leaves each rank fewer columns."
    ),
    r"smallest batch": "Name the rule in the option enable, which gives it a range of its own.",
    r"was slower in its self-check": "Nothing: the nodes that stay are faster on your device.",
    r"the dtype is \S+, and must be": "Serve with a --dtype that the kernel takes.",
    r"it is not installed": "Install vllm-ascend with its custom ops and triton-ascend.",
    r"no C compiler": "Install a C compiler, or point CC at one.",
    r"two tensors, which would need a copy": "Compute gate and up with one matmul, and split its result.",
    r"is also read by": "Have that reader use the pattern's input or its final result.",
    r"writes in place": "Make that write out of place, or move it out from between the pattern's ops.",
    r"epsilon is": "Give the norm its epsilon as a Python float.",
    r"broadcasts or mixes dtypes": "Give both terms of the add one shape and one dtype.",
    r"converted at every step": "Turn on rule fold_weights, which converts the scale once.",
    r"cannot see every write": "Set enable=pack_weights, if nothing writes weights through .data or NumPy.",
    r"gradients are needed": "Call the model under torch.no_grad() or torch.inference_mode().",
    r"autocast": "Cast the model to that dtype, and call it without autocast.",
    r"reads a value back to the CPU": "Keep the value in a tensor, as torch.where does for a branch.",
}


def advice(reason: str) -> str | None:
    return next((text for pattern, text in _BY_REASON.items() if re.search(pattern, reason)), None)
