"""What a user can do about a miss. Where the answer is nothing, that is said too."""

import dataclasses
import math
import re

from ascend_compile.report import Remark

_SHARDED = re.compile(
    r"(?:vector buffer|last dimension|width of q) is (\d+), and must be at most ([1-9]\d*)",
)
_BY_REASON = {
    r"crashed with": "Send us that crash folder. The model runs without that pass, or else unfused.",
    r"without capture-time fusion": (
        "The graphs are still captured, with the compiler's other fusions. Send us this report."
    ),
    r"stays inside .*: no rule joins it": (
        "No flag changes this. A rule of your own could fuse it: see docs/extending.md."
    ),
    r"stays inside (\S+):": r"No flag changes this: it needs a change to the code of \1.",
    r"needs self_check=true": "Set self_check=true: this kernel is used once it has passed on your device.",
    r"failed its self-check|has no self-check": (
        "Run `ascend-compile doctor`, and check that torch_npu matches your CANN."
    ),
    r"was slower in its self-check": "Nothing: the kernels that stay are faster on your device.",
    r"VLLM_BATCH_INVARIANT": "Unset VLLM_BATCH_INVARIANT, if results may depend on the batch.",
    r"smallest batch": (
        "Nothing for decode, which this kernel does not suit. For large prefills, name the rule in the "
        "option enable, which compiles the model a second time for them."
    ),
    r"number of ranks is|ranks, and must be": "Use a --tensor-parallel-size of 2, 4 or 8.",
    r"inner size is \d+, and must be at least": (
        "A smaller --tensor-parallel-size leaves each rank a larger matmul."
    ),
    r"ranks span several nodes": "Keep each tensor-parallel group on one node.",
    r"MegaMoe": "Nothing, while enable_fused_mc2 is on: MegaMoe already fuses the MoE layer's collectives.",
    r"the dtype is \S+, and must be torch\.(\w+)": r"Serve with --dtype \1, if the model allows it.",
    r"table is torch\.(\w+), and must be torch\.(\w+)": (
        r"No flag changes this: the model keeps its RoPE table in \1, and \2 would round its angles."
    ),
    r"needs triton-ascend": "Install triton-ascend, in the version that vllm-ascend asks for.",
    r"it is not installed": "Install vllm-ascend with its custom ops and triton-ascend.",
    r"it is for .*, and this chip is|has no kernel for": (
        "Nothing on this chip, which has no such kernel. An extension can add one: see docs/extending.md."
    ),
    r"no C compiler": "Install a C compiler, or point CC at one.",
    r"two tensors, which would need a copy": "Compute gate and up with one matmul, and split its result.",
    r"is also read by .*which rule (\w+) made": (
        r"Nothing: rule \1 fused the same values first. To try this rule instead, set disable=\1."
    ),
    r"is also read by": "In the model's code, have that reader use the pattern's input or its final result.",
    r"computes it in torch.float64": "Compute it in float32, if that is precise enough.",
    r"must stay transposed in memory": "Call .contiguous() on the transposed product.",
    r"writes in place": "Make that write out of place, or move it out from between the pattern's ops.",
    r"epsilon is": "Give the norm its epsilon as a Python float.",
    r"broadcasts or mixes dtypes": "Give both terms of the add one shape and one dtype.",
    r"converted at every step": "Rule fold_weights converts it, under vLLM with graphs and no offload.",
    r"the forward writes to a weight": "Nothing: that arithmetic must run after the write.",
    r"gradients are needed": "Call the model under torch.no_grad() or torch.inference_mode().",
    r"autocast": "Cast the model to that dtype, and call it without autocast.",
    r"reads a value back to the CPU": "Keep the value in a tensor, as torch.where does for a branch.",
    r"a graph would freeze its value": "Move that tensor to the model's device before the call.",
    r"draws random numbers": "Draw them outside the compiled function, and pass them in.",
    r"a result shares memory": (
        "Return a .clone() of that result, or do not return it. Until then the fused code runs uncaptured."
    ),
    r"To have them captured, (.*)": r"To have those calls captured, \1.",
    r"the graphs need (\d+) bytes": r"Raise the option max_graph_bytes to at least \1.",
    r"inside a capture": "Call the compiled function once before you capture it.",
    r"uses a mode or a stream|inference mode|gradient mode": "Switch it outside the compiled function.",
    r"compiling failed": "Send us this report. The model runs uncompiled.",
    r"(head size|rotary size|last dimension|half a row|list of sections).*, and must be": (
        "No flag changes this: the size is part of the model, and the vendor's kernel does not take it."
    ),
}
_OTHERWISE = (
    "No flag changes this: it follows from the model's code. The unfused ops run, with the same results."
)


def advice(remark: Remark) -> str:
    reason = remark.reason or ""
    if remark.advice:
        return remark.advice
    if too_wide := _SHARDED.search(reason):
        times = 2 ** math.ceil(math.log2(max(int(too_wide[1]) / int(too_wide[2]), 2)))
        return f"It would fit with a --tensor-parallel-size {times} times as large, if you have the devices."
    found = (
        match.expand(text) for pattern, text in _BY_REASON.items() if (match := re.search(pattern, reason))
    )
    return next(found, _OTHERWISE)


def advised(remark: Remark) -> Remark:
    return dataclasses.replace(remark, advice=advice(remark)) if remark.status == "missed" else remark
