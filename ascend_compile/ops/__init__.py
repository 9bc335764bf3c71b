"""Our ops: one for each concept, however a model spells it and whichever device runs it.

An op is a plain torch function under `base.op`, with example inputs and a tolerance. `swiglu(x)` is
`silu(gate) * up`: the rules make it, a `kernel.Kernel` runs it, and `doctor` compares the two.

`effects` sorts torch's own ops into kinds. What we know of the vendors' is in `vendor/`.
"""

from ascend_compile.ops.activations import *
from ascend_compile.ops.base import *
from ascend_compile.ops.matmuls import *
from ascend_compile.ops.norms import *
from ascend_compile.ops.quantisation import *
from ascend_compile.ops.rotary import *
