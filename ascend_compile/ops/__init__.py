"""Our ops: one for each concept, however a model spells it and whichever device runs it."""

from ascend_compile.ops.activations import *
from ascend_compile.ops.base import *
from ascend_compile.ops.matmuls import *
from ascend_compile.ops.norms import *
from ascend_compile.ops.quantisation import *
from ascend_compile.ops.rotary import *
