"""Compare a level's logits with -O0's, and name the first rewrite or graph that makes them differ."""

import argparse
import bisect
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ascend_compile.cli import reproducers, sizes_flag
from ascend_compile.cli.comparison import Batch, Comparison, Distance
from ascend_compile.cli.logits import LOGIT_TOLERANCES, is_informative
from ascend_compile.cli.remote import EngineError, Remote, add_model_argument
from ascend_compile.cli.terminal import progress
from ascend_compile.cli.verify_batches import STEPS, Batcher, with_padding
from ascend_compile.files import InputError, write_atomically

FORMAT = 1
_PROMPTS = (
    "The capital of France is",
    "A compiler translates a program from one language into another, and then",
    "def fibonacci(n):",
    "Water boils at a lower temperature on a mountain because",
    "One, two, three,",
    "She opened the door, looked at the empty room, and said",
    "Seventeen times three is",
)
_MOST_PROMPT_BYTES = 1 << 20
_NO_CAPTURE_FUSION = "-cc.inductor_compile_config.ascend_compile.capture_fusion=false"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="UTF-8 text with one prompt on each line"
    )
    parser.add_argument(
        "--tolerance", type=_positive, metavar="X", help="the relative error allowed (default: by dtype)"
    )
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="where a reproducing script goes"
    )


def run(args: argparse.Namespace) -> int:
    texts = _read_prompts(args.prompts) if args.prompts else _PROMPTS
    with (
        progress("Running the prompts at -O0"),
        Remote("verify:VerifiedEngine", args.model, args.engine_flags, True) as eager,
    ):
        facts = eager.call("describe")
        batcher = Batcher(eager.call("encode", [" ".join(_PROMPTS)])[0], *facts["limits"])
        batches = batcher.of_prompts(eager.call("encode", texts))
        stand_ins = _no_stand_ins if facts["dtype"] == "float32" else batcher.stand_ins
        want = {
            each: eager.call("logits", [each], STEPS)
            for batch in batches
            for each in (batch, *stand_ins(batch))
        }
    if not is_informative([request for batch in batches for request in want[batch]]):
        raise InputError("at -O0 the logits are constant or not finite, so there is nothing to compare with")
    tolerance = args.tolerance or LOGIT_TOLERANCES[facts["dtype"]]
    result: dict[str, Any] = {
        "format": FORMAT,
        "dtype": facts["dtype"],
        "tolerance": tolerance,
        "error": None,
    }
    try:
        with progress("Starting the engine to verify"):
            engine = Remote("verify:VerifiedEngine", args.model, args.engine_flags, False)
        with engine:
            result |= _Trial(engine, args, batcher).run(
                Comparison(batches, want.__getitem__, stand_ins, tolerance)
            )
    except EngineError as error:
        result["fault"] = {
            "kind": "crash",
            "what": f"-O0 runs, but at this level {error}",
            "flag": None,
            "script": None,
        }
    if args.json:
        print(json.dumps(result, indent=1))
    else:
        _print(result)
    return bool(result["fault"])


def _no_stand_ins(batch: Batch) -> list[Batch]:
    return []


class _Trial:
    """Compares one engine with -O0, and each of its graphs with no graph. It bisects if they differ."""

    def __init__(self, engine: Remote, args: argparse.Namespace, batcher: Batcher) -> None:
        self._engine, self._args, self._batcher = engine, args, batcher
        self._facts = engine.call("describe")

    def run(self, prompts: Comparison) -> dict[str, Any]:
        with progress(f"Running the prompts at -O{self._facts['level']}"):
            distances = [self._distance(prompts, graphs=None)]
        fault = None
        used, captured = self._switch("graphs")
        if distances[0].error > prompts.tolerance:
            with progress("They differ. Running them with no graphs"):
                is_a_rewrite = self._fails(prompts, graphs=[])
            fault = self._blame_a_rewrite(prompts) if is_a_rewrite else self._blame_a_graph(prompts)
        elif others := [graph for graph in captured if graph not in used]:
            # -O0's engine is gone, and these sizes were not known then. This one has just agreed with it.
            uncaptured = functools.cache(functools.partial(self._logits, []))
            rest = dataclasses.replace(prompts, batches=self._reaching(others), reference=uncaptured)
            with progress(f"Running the other {len(others)} graphs"):
                distances.append(self._distance(rest, graphs=others))
            if distances[1].error > rest.tolerance:
                fault = self._blame_a_graph(rest, among=others)
        used, _ = self._switch("graphs")
        error = max(distance.error for distance in distances)
        return {
            "level": self._facts["level"],
            "error": error if math.isfinite(error) else None,
            "unusual_errors": sorted(e for distance in distances for e in distance.unusual.values()),
            "graphs_run": len(used),
            "graphs_captured": len(captured),
            "graphs_not_run": [{"mode": m, "tokens": n} for m, n in sorted(set(captured) - set(used))],
            "fault": fault,
        }

    def _reaching(self, graphs: Sequence[Any]) -> list[Batch]:
        """A batch for each of these graphs."""
        mixed, decode = self._switch("sizes")
        batches = []
        for mode, tokens in sorted(graphs):
            requests, rest = divmod(tokens, self._facts["tokens_per_decode"])
            if mode == "FULL" and not rest and requests in decode:
                batches.append(self._batcher.decoding(with_padding(requests, decode)))
            else:
                batches.append(self._batcher.prefilling(with_padding(tokens, mixed)))
        return batches

    def _blame_a_graph(self, comparison: Comparison, among: Sequence[Any] | None = None) -> dict[str, Any]:
        used = [graph for graph in self._switch("graphs")[0] if among is None or graph in among]

        def fails(graphs: Sequence[Any]) -> bool:
            with progress(f"Bisecting: {len(graphs)} of {len(used)} graphs"):
                return self._fails(comparison, graphs)

        mode, tokens = _first_at_fault(used, fails)
        mixed, decode = self._switch("sizes")
        mixed = [size for size in mixed if size != tokens]
        decode = [size for size in decode if size * self._facts["tokens_per_decode"] != tokens]
        other_modes = [graph for graph in used if graph[0] != mode]
        if (mixed or decode) and not fails([graph for graph in used if graph[1] != tokens]):
            flag = sizes_flag.of(mixed, decode)
        elif other_modes and not fails(other_modes):
            flag = f"-cc.cudagraph_mode={'PIECEWISE' if mode == 'FULL' else 'FULL_DECODE_ONLY'}"
        else:
            flag = "-cc.cudagraph_mode=NONE"
        script = reproducers.graph_script(
            self._args.engine_flags, self._facts["config"], comparison.batches, STEPS
        )
        what = f"the {mode} graph for {tokens} token{'' if tokens == 1 else 's'}"
        return {
            "kind": "graph",
            "mode": mode,
            "tokens": tokens,
            "what": what,
            "flag": flag,
            # Those fusions are part of the graphs, so only a new start can tell one from the other.
            "try_first": _NO_CAPTURE_FUSION if self._switch("fused_at_capture") else None,
            "script": self._save(script),
        }

    def _blame_a_rewrite(self, comparison: Comparison) -> dict[str, Any]:
        sites = self._switch("allow_rewrites", None)

        def fails(allowed: Sequence[Any]) -> bool:
            with progress(f"Bisecting: {len(allowed)} of {len(sites)} rewrites"):
                self._switch("allow_rewrites", allowed)
                return self._fails(comparison, graphs=[])

        if not sites or fails([]):
            what = "no rewrite or graph of ours: tracing the model is enough to change its logits"
            return {"kind": "tracing", "what": what, "flag": "-cc.mode=NONE", "script": None}
        rule, source = _first_at_fault(sites, fails)
        cases = self._switch("cases", (rule, source))
        # One op has far less rounding than a whole model.
        script = reproducers.rewrite_script(
            cases, self._facts["plugins"], self._facts["level"], comparison.tolerance / 10
        )
        disabled = ",".join([*self._switch("disabled"), rule])
        return {
            "kind": "rewrite",
            "rule": rule,
            "source": source,
            "what": f"rule {rule} at {source}" if source else f"rule {rule}",
            "flag": f"-cc.inductor_compile_config.ascend_compile.disable={disabled}",
            "script": self._save(script),
        }

    def _fails(self, comparison: Comparison, graphs: Sequence[Any]) -> bool:
        return self._distance(comparison, graphs).error > comparison.tolerance

    def _distance(self, comparison: Comparison, graphs: Sequence[Any] | None) -> Distance:
        return comparison.distance(functools.partial(self._logits, graphs))

    def _logits(self, graphs: Sequence[Any] | None, batch: Batch) -> Any:
        self._switch("allow_graphs", graphs)
        return self._engine.call("logits", [batch], STEPS)

    def _switch(self, *args: Any) -> Any:
        return self._engine.call("switch", *args)

    def _save(self, script: str) -> str | None:
        names = (self._args.out.expanduser() / f"reproduce_{i}.py" for i in itertools.count(1))
        try:
            write_atomically(path := next(name for name in names if not name.exists()), script)
        except OSError as error:
            print(f"ascend-compile: the script cannot be saved: {error}", file=sys.stderr)
            return None
        return str(path)


def _first_at_fault(items: Sequence[Any], fails: Callable[[Sequence[Any]], bool]) -> Any:
    """Bisects for the first item that causes the failure."""
    return items[bisect.bisect_left(range(1, len(items)), True, key=lambda count: fails(items[:count]))]


def _read_prompts(path: Path) -> list[str]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_PROMPT_BYTES + 1)
        if len(data) > _MOST_PROMPT_BYTES:
            raise ValueError(f"it is larger than {_MOST_PROMPT_BYTES >> 20} MiB")
        if b"\0" in data:
            raise ValueError("it is not UTF-8 text")
        if not (texts := [line.strip() for line in data.decode("utf-8-sig").splitlines() if line.strip()]):
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read prompts from {path}: {error}") from error
    return texts


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a positive number")


def _print(result: dict[str, Any]) -> None:
    fault = result["fault"]
    if fault and fault["kind"] == "crash":
        print(fault["what"])
        return
    error = "not finite" if result["error"] is None else f"{result['error']:.2g}"
    print(
        f"-O{result['level']} {'differs from' if fault else 'agrees with'} -O0: the largest relative error "
        f"in the logits is {error}, and {result['dtype']} allows {result['tolerance']:g}."
    )
    print(f"{result['graphs_run']} of the {result['graphs_captured']} captured graphs ran.")
    if result["graphs_not_run"] and not fault:
        names = ", ".join(f"{graph['mode']} {graph['tokens']}" for graph in result["graphs_not_run"])
        print(f"No batch reached these, by mode and tokens: {names}.")
    if unusual := result["unusual_errors"]:
        print(
            f"Not counted: {len(unusual)} unusual prompt{'s' * (len(unusual) > 1)}, with an error of up to "
            f"{max(unusual):.2g}. Other prompts in the same place agree,\n"
            "which is how magnified rounding looks. With --dtype float32, every prompt counts."
        )
    if fault:
        print(f"\nAt fault:     {fault['what']}\nTurn it off:  {fault['flag']}")
        if "_sizes=" in fault["flag"]:
            print(" " * 14 + sizes_flag.ADVICE)
        if fault.get("try_first"):
            print(f"Or try first: {fault['try_first']}, which keeps the graph")
        if fault["script"]:
            print(f"Reproduce it: python {shlex.quote(fault['script'])}")
