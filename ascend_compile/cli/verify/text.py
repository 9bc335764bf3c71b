"""Puts `verify`'s result into words."""

import shlex
from collections.abc import Iterator

from ascend_compile.cli import sizes_flag
from ascend_compile.files import Json


def print_result(result: Json) -> None:
    fault = result["fault"]
    if fault and fault["kind"] == "crash":
        print(fault["what"])
        return
    gaps = [] if fault else [*_graphs_not_run(result), *result["not_compared"]]
    verdict = "differs from -O0" if fault else "agrees with -O0" + " as far as it was compared" * bool(gaps)
    error = "not finite" if result["error"] is None else f"{result['error']:.2g}"
    print(
        f"-O{result['level']} {verdict}: the largest relative error in the logits is {error}, and "
        f"{result['dtype']} allows {result['tolerance']:g}."
    )
    print(f"{result['graphs_run']} of the {result['graphs_captured']} captured graphs ran.")
    for gap in gaps:
        print(f"Not compared: {gap}.")
    for reason in result["why_not_fused_at_capture"]:
        print(f"No fusion at capture: {reason}.")
    if unusual := result["unusual_errors"]:
        print(
            f"Not counted: {len(unusual)} of verify's own prompts, with an error of up to "
            f"{max(unusual):.2g}. Other prompts in the same place agree,\n"
            "which is how magnified rounding looks."
        )
    if numbers := result["differing_prompts"]:
        print(f"Of your prompts, these differ: {', '.join(map(str, numbers))}. verify's own agree.")
    is_in_doubt = unusual or (numbers and result["error"] is not None)
    if is_in_doubt and result["dtype"] not in (result["finest_dtype"], "float32"):
        print(f"With --dtype {result['finest_dtype']}, rounding shrinks and a fault stays.")
    if fault:
        _print_fault(fault)


def _graphs_not_run(result: Json) -> Iterator[str]:
    graphs = result["graphs_not_run"]
    if names := [f"{graph['mode']} {graph['tokens']}" for graph in graphs if not graph["adapters"]]:
        yield f"these graphs, by mode and tokens: {', '.join(names)}"
    if len(graphs) > len(names):
        yield f"the {len(graphs) - len(names)} graphs that apply adapters"


def _print_fault(fault: Json) -> None:
    print(f"\nAt fault:     {fault['what']}")
    if fault["flag"]:
        print(f"Turn it off:  {fault['flag']}")
        if "_sizes=" in fault["flag"]:
            print(" " * 14 + sizes_flag.ADVICE)
    if fault.get("try_first"):
        print(f"Or try first: {fault['try_first']}, which keeps the graph")
    if fault["script"]:
        print(f"Reproduce it: python {shlex.quote(fault['script'])}")
