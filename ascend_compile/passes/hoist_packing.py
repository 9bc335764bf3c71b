"""Makes each packed weight an input of the graph, so that no step packs it again."""

from torch.fx import Graph

from ascend_compile.fx.nodes import first_input, op_name, placeholders, val
from ascend_compile.passes.matching import skip_views


def hoist_packing(graph: Graph) -> list[int]:
    """The new inputs follow the others. Returns the position of each one's weight."""
    inputs, sources = placeholders(graph), []
    for pack in [node for node in graph.nodes if op_name(node) == "ascend_compile_host::pack"]:
        sources.append(inputs.index(skip_views(first_input(pack))))
        with graph.inserting_after(inputs[-1]):
            inputs.append(graph.placeholder(f"packed_{len(sources)}"))
        inputs[-1].meta["val"] = val(pack)
        pack.replace_all_uses_with(inputs[-1])
        graph.erase_node(pack)
    return sources
