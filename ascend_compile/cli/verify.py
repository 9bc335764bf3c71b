"""Compare a level's logits with -O0's, and name the first rewrite or graph that makes them differ."""

import argparse
import bisect
import itertools
import json
import math
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ascend_compile.cli import reproducers, sizes_flag
from ascend_compile.cli.logits import LOGIT_TOLERANCES, is_informative, largest_error
from ascend_compile.cli.remote import EngineError, Remote, add_model_argument
from ascend_compile.cli.terminal import progress
from ascend_compile.files import InputError, write_atomically

FORMAT = 1
_STEPS = 6
_BATCHES = (1, 2, 3, 7, 13)
"""Requests at once. The larger ones need padding."""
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
        batches = _batches(eager.call("encode", texts), facts)
        want = eager.call("logits", batches, _STEPS)
    if not is_informative(want):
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
            result |= _Trial(engine, args, batches, want, tolerance).run()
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


class _Trial:
    """Compares one engine with -O0's logits, and bisects if they differ."""

    def __init__(
        self, engine: Remote, args: argparse.Namespace, batches: list[Any], want: Any, tolerance: float
    ) -> None:
        self._engine, self._args, self._batches, self._want, self._tolerance = (
            engine,
            args,
            batches,
            want,
            tolerance,
        )
        self._facts = engine.call("describe")

    def run(self) -> dict[str, Any]:
        with progress(f"Running the prompts at -O{self._facts['level']}"):
            error = self._error(graphs=None)
        used, captured = self._switch("graphs")
        fault = None
        if error > self._tolerance:
            with progress("They differ. Running them with no graphs"):
                graphs_are_at_fault = self._error(graphs=[]) <= self._tolerance
            fault = self._blame_a_graph(used, captured) if graphs_are_at_fault else self._blame_a_rewrite()
        counts = {"graphs_run": len(used), "graphs_captured": len(captured)}
        return {
            "level": self._facts["level"],
            "error": error if math.isfinite(error) else None,
            **counts,
            "fault": fault,
        }

    def _blame_a_graph(self, used: list[Any], captured: list[Any]) -> dict[str, Any]:
        def fails(graphs: Sequence[Any]) -> bool:
            with progress(f"Bisecting: {len(graphs)} of {len(used)} graphs"):
                return self._error(graphs) > self._tolerance

        mode, tokens = _first_at_fault(used, fails)
        other_sizes = sorted({size for _, size in captured} - {tokens})
        other_modes = [graph for graph in used if graph[0] != mode]
        if other_sizes and not fails([graph for graph in used if graph[1] != tokens]):
            flag = sizes_flag.of(other_sizes)
        elif other_modes and not fails(other_modes):
            flag = f"-cc.cudagraph_mode={'PIECEWISE' if mode == 'FULL' else 'FULL_DECODE_ONLY'}"
        else:
            flag = "-cc.cudagraph_mode=NONE"
        script = reproducers.graph_script(
            self._args.engine_flags, self._facts["config"], self._batches, _STEPS
        )
        what = f"the {mode} graph for {tokens} token{'' if tokens == 1 else 's'}"
        return {
            "kind": "graph",
            "mode": mode,
            "tokens": tokens,
            "what": what,
            "flag": flag,
            "script": self._save(script),
        }

    def _blame_a_rewrite(self) -> dict[str, Any]:
        sites = self._switch("allow_rewrites", None)

        def fails(allowed: Sequence[Any]) -> bool:
            with progress(f"Bisecting: {len(allowed)} of {len(sites)} rewrites"):
                self._switch("allow_rewrites", allowed)
                return self._error(graphs=[]) > self._tolerance

        if not sites or fails([]):
            what = "no rewrite or graph of ours: tracing the model is enough to change its logits"
            return {"kind": "tracing", "what": what, "flag": "-cc.mode=NONE", "script": None}
        rule, source = _first_at_fault(sites, fails)
        cases = self._switch("cases", (rule, source))
        # One op has far less rounding than a whole model.
        script = reproducers.rewrite_script(
            cases, self._facts["plugins"], self._facts["level"], self._tolerance / 10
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

    def _error(self, graphs: Sequence[Any] | None) -> float:
        self._switch("allow_graphs", graphs)
        return largest_error(self._engine.call("logits", self._batches, _STEPS), self._want)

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


def _batches(prompts: list[list[int]], facts: dict[str, Any]) -> list[list[list[int]]]:
    """Each size of batch, and then more of the largest until every prompt has run."""
    if too_long := [i for i, prompt in enumerate(prompts, 1) if len(prompt) + _STEPS > facts["most_tokens"]]:
        raise InputError(f"prompt {too_long[0]} does not fit the model's {facts['most_tokens']} tokens")
    sizes = sorted({min(size, facts["most_requests"]) for size in _BATCHES})
    sizes += [sizes[-1]] * math.ceil(max(len(prompts) - sum(sizes), 0) / sizes[-1])
    endless = itertools.cycle(prompts)
    return [list(itertools.islice(endless, size)) for size in sizes]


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
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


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
    print(f"The prompts ran {result['graphs_run']} of the {result['graphs_captured']} captured graphs.")
    if fault:
        print(f"\nAt fault:     {fault['what']}\nTurn it off:  {fault['flag']}")
        if fault["flag"].startswith(sizes_flag.PREFIX):
            print(" " * 14 + sizes_flag.ADVICE)
        if fault["script"]:
            print(f"Reproduce it: python {shlex.quote(fault['script'])}")
