"""Check this machine's versions and kernels. With a model, also start it, and say whether it will serve."""

import argparse
import json
import multiprocessing
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

from ascend_compile.cli.doctor import collectives, machine
from ascend_compile.cli.remote import EngineError
from ascend_compile.cli.replicas import Engines
from ascend_compile.cli.terminal import print_table, progress
from ascend_compile.files import InputError, Json

FORMAT = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", metavar="MODEL", help="a folder or a hub name. vLLM's engine flags may follow it"
    )
    parser.add_argument(
        "--device", choices=("ascend", "host"), help="without a model (default: ascend if there is an NPU)"
    )


def run(args: argparse.Namespace) -> int:
    if args.model and args.device:
        raise InputError("--device is for use without a model. A model runs where vLLM puts it")
    if args.engine_flags and not args.model:
        raise InputError(f"unrecognized arguments: {' '.join(args.engine_flags)}")
    found = _with_model(args) if args.model else machine.examine(args.device)
    findings = _findings(found)
    result = {"format": FORMAT, **found, "findings": findings, "issue": _issue(found, findings)}
    if args.json:
        print(json.dumps(result, indent=1))
    else:
        _print_machine(result)
        if args.model:
            _print_model(result["model"])
        print("", *findings or [_all_is_well(result)], sep="\n")
    return bool(findings)


def _with_model(args: argparse.Namespace) -> Json:
    with Engines().start("doctor:ExaminedModel", args.model, args.engine_flags) as engine:
        # In a process that ends, so that it holds none of the device's memory when the engine starts.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found = pool.submit(machine.examine, None).result()
        model: Json = {"name": args.model, "serves": False, "failure": None}
        steps = {"start": "Starting the engine", "serve": "Running overlapping requests"}
        for step, doing in steps.items():
            try:
                with progress(doing):
                    model |= engine.call(step, found["computes"])
            except EngineError as error:
                model["failure"] = f"{doing}, {error}"
                break
        else:
            model["serves"] = True if found["computes"] else None
    if model["serves"] and found["chip"] and model["tensor_parallel_size"] > 1:
        model["all_reduce"] = collectives.time_both_modes(model["tensor_parallel_size"], model["hidden_size"])
    return {**found, "model": model}


def _findings(result: Json) -> list[str]:
    from ascend_compile.devices.arithmetic import COMPUTES_NOTHING

    model, findings = result.get("model", {}), []
    rows = [*result["kernels"], *model.get("kernels", [])]
    if wrong := sorted({row["kernel"] for row in rows if row["status"] in ("failed", "faulted")}):
        findings.append(
            f"These kernels failed: {', '.join(wrong)}. A server leaves out any that fails its self-check.\n"
            "Check that torch_npu matches your CANN, and open an issue with the form that ends --json."
        )
    if not result["computes"]:
        findings.append(f"No result could be checked: {COMPUTES_NOTHING}.")
    if model.get("failure"):
        findings.append(
            f"{model['name']} will not serve. {model['failure']}\n"
            "With ASCEND_COMPILE=off, this command tries the same without ascend_compile."
        )
    elif findings and model.get("serves"):
        findings.append(f"{model['name']} will still serve.")
    return findings


def _issue(found: Json, findings: Sequence[str]) -> dict[str, str]:
    """A title and a body in Markdown, for this project's tracker. They hold no weight, prompt or path."""
    model = found.get("model", {})
    rows = [*found["kernels"], *model.get("kernels", [])]
    statuses = Counter(row["status"] for row in rows)
    how = "did not serve" if model.get("failure") else "found a fault" if findings else "found no fault"
    timed = model.get("all_reduce")
    facts = {"device": found["chip"] or found["device"], **found["versions"]}
    facts |= {name: model[name] for name in ("architecture", "dtype", "quantization") if name in model}
    lines = [
        *(f"- {name}: `{value}`" for name, value in facts.items() if value),
        f"- kernels: {', '.join(f'{count} {status}' for status, count in statuses.items())}",
        *(f"- `{row['kernel']}` {row['status']}" for row in rows if row["status"] in ("failed", "faulted")),
        *(
            f"- `{each['kernel']}` for {each['rule']} at {each['tokens']} tokens: "
            f"{each['kernel_us']:.1f} us against {each['original_us']:.1f} us"
            for each in model.get("timings", ())
        ),
        *(f"- all-reduce in the {mode} mode: {timed[mode]['us']} us" for mode in ("default", "AIV") if timed),
        "\nWhat I ran, and what I expected:\n",
    ]
    return {"title": f"doctor on {found['device']}: {how}", "body": "\n".join(lines)}


def _all_is_well(result: Json) -> str:
    if not (model := result.get("model")):
        return "No kernel failed. `ascend-compile doctor MODEL` also tries a model."
    return f"{model['name']} will serve{'' if model['summary'] else ', without ascend_compile'}."


def _print_machine(result: Json) -> None:
    facts = {**result["versions"], "platform": result["platform"], "device": result["device"]}
    if result["chip"]:
        facts["device"] += f" ({result['chip']})"
    print_table(((name, value or "not found") for name, value in facts.items()), text=(0, 1))
    rows = [("kernel", "status", "error", "speed-up", "")]
    for row in result["kernels"]:
        error = "" if row["error"] is None else f"{row['error']:.2f}"
        speedup = "" if row["speedup"] is None else f"{row['speedup']:.1f}x"
        notes = row["reason"], None if row["confirmed"] else "unconfirmed: its meaning is inferred"
        rows.append((row["kernel"], row["status"], error, speedup, "; ".join(filter(None, notes))))
    print()
    print_table(rows, text=(0, 1, 4))
    if result["computes"]:
        print(
            "\nThe error is a share of the tolerance: up to 1 passes. The speed-up is over the unfused ops."
        )


def _print_model(model: Json) -> None:
    if "start_seconds" not in model:
        return
    print(
        f"\n{model['architecture']} in {model['dtype']} started at -O{model['level']} "
        f"in {model['start_seconds']:.0f} s."
    )
    if model["summary"]:
        print(model["summary"])
    if model["kernels"]:
        rows = [("kernel", "at this model's shape", "status", "")]
        for row in model["kernels"]:
            shape = next((shape for shape in row["shapes"].values() if len(shape) > 1), "")
            rows.append((row["kernel"], str(shape), row["status"], row["reason"] or ""))
        print("\nThe self-check tried each kernel that ascend_compile put in place of the model's own:")
        print_table(dict.fromkeys(rows), text=range(4))
    if "requests" in model:
        graphs = "" if model["graphs_run"] is None else f", and replayed {len(model['graphs_run'])} graphs"
        print(f"\n{model['requests']} overlapping requests finished in {model['steps']} steps{graphs}.")
    if "all_reduce" in model:
        print(collectives.described(model["all_reduce"]))
