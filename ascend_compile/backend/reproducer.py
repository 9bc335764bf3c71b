"""A few nodes as source code with their inputs' layouts, which a script can run without the model."""

import re

from torch import Tensor
from torch.utils._pytree import tree_leaves

from ascend_compile.backend.job import Job
from ascend_compile.files import Json
from ascend_compile.fx import sizes
from ascend_compile.fx.fragment import Fragment
from ascend_compile.fx.nodes import placeholders, val
from ascend_compile.report import Report

_TOKENS = 8


def whole_graph(job: Job) -> Fragment:
    with job.traced(Report("")) as traced:
        graph = traced.module.graph
    given = [n for n in graph.nodes if n.op in ("placeholder", "get_attr") and isinstance(val(n), Tensor)]
    return Fragment.cut(
        given, [n for n in tree_leaves(graph.output_node().args) if isinstance(val(n), Tensor)]
    )


def write_case(fragment: Fragment) -> Json:
    graph = fragment.copy()
    sizes.specialise(graph, _TOKENS)
    code = graph.python_code("self").src.strip().replace("def forward(self, ", "def forward(")
    values = [val(node) for node in placeholders(fragment.graph)]
    return {
        "code": re.sub(r";  [\w =]+ = None$", "", code, flags=re.MULTILINE).rstrip(),
        "device": values[0].device.type,
        "inputs": [
            {
                "shape": [sizes.evaluate(n, _TOKENS) for n in value.shape],
                "stride": [sizes.evaluate(n, _TOKENS) for n in value.stride()],
                "dtype": str(value.dtype),
                "is_weight": None not in map(sizes.static, value.shape),
            }
            for value in values
        ],
    }
