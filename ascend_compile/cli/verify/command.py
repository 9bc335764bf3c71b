"""Compare a level's logits with -O0's, and name the first rewrite or graph that makes them differ."""

import argparse
import bisect
import contextlib
import dataclasses
import functools
import itertools
import json
import math
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ascend_compile.cli import sizes_flag
from ascend_compile.cli.remote import EngineError, add_model_argument
from ascend_compile.cli.replicas import Engines, Together
from ascend_compile.cli.terminal import progress
from ascend_compile.cli.verify import reproducers
from ascend_compile.cli.verify.batches import STEPS, Batcher, with_padding
from ascend_compile.cli.verify.comparison import Batch, Distance, LogitComparison, Prompt
from ascend_compile.cli.verify.text import print_result
from ascend_compile.files import InputError, Json, write_atomically
from ascend_compile.platform.commands.vllm_types import GraphName, RewriteSite
from ascend_compile.tolerances import LOGITS, Request, is_informative

FORMAT = 1
T = TypeVar("T")
Fault = Json
_PROMPTS = (
    "The capital of France is",
    "A compiler translates a program from one language into another, and then",
    "def fibonacci(n):",
    "Water boils at a lower temperature on a mountain because",
    "One, two, three,",
    "She opened the door, looked at the empty room, and said",
    "Seventeen times three is",
)
_TRIES_FOR_A_GRAPH = 3
_MOST_PROMPT_BYTES = 1 << 20
_NO_CAPTURE_FUSION = "-cc.inductor_compile_config.ascend_compile.capture_fusion=false"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "--prompts", type=Path, metavar="FILE", help="text with one prompt on each line, which always counts"
    )
    parser.add_argument(
        "--tolerance", type=_positive, metavar="X", help="the relative error allowed (default: by dtype)"
    )
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="where a reproducing script goes"
    )


def run(args: argparse.Namespace) -> int:
    texts, engines = _read_prompts(args.prompts) if args.prompts else [], Engines()
    with (
        progress("Running the prompts at -O0"),
        engines.start("verify:VerifiedEngine", args.model, args.engine_flags, True) as eager,
    ):
        facts = eager.call("describe")
        tolerance = args.tolerance or LOGITS[facts["dtype"]]
        batcher = Batcher(eager.call("encode", [" ".join(_PROMPTS)])[0], *facts["limits"])
        given = [tuple(prompt) for prompt in eager.call("encode", texts)]
        stand_ins = _no_stand_ins if facts["dtype"] == "float32" else batcher.stand_ins
        want: dict[Batch, Sequence[Request]] = {}
        compare = functools.partial(LogitComparison, reference=want.__getitem__, tolerance=tolerance)
        comparisons = [
            compare(
                batcher.of_prompts(batcher.cut_to_fit(eager.call("encode", _PROMPTS))), stand_ins=stand_ins
            ),
            compare(batcher.long_prefills(facts["compiled_sizes"]), stand_ins=stand_ins),
            # The user asks about these very prompts, so no other may take the place of one.
            *([compare(batcher.of_prompts(given), stand_ins=_no_stand_ins)] if given else []),
        ]
        for comparison in comparisons:
            for batch in comparison.batches:
                for each in batch, *comparison.stand_ins(batch):
                    want[each] = eager.call("logits", each, STEPS)
    if not is_informative([request for requests in want.values() for request in requests]):
        raise InputError("at -O0 the logits are constant or not finite, so there is nothing to compare with")
    result: Json = {
        "format": FORMAT,
        "dtype": facts["dtype"],
        "tolerance": tolerance,
        "error": None,
    }
    try:
        with progress("Starting the engine to verify"):
            engine = engines.start("verify:VerifiedEngine", args.model, args.engine_flags, False)
        with engine:
            result |= _Trial(engine, args, batcher).run(comparisons, given)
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
        print_result(result)
    return bool(result["fault"])


def _no_stand_ins(batch: Batch) -> list[Batch]:
    return []


class _Trial:
    """Compares one engine with -O0, and each of its graphs with no graph. It bisects if they differ."""

    def __init__(self, engine: Together, args: argparse.Namespace, batcher: Batcher) -> None:
        self._engine, self._args, self._batcher = engine, args, batcher
        self._facts = engine.call("describe")
        self._graphs_of: dict[Batch, list[GraphName]] = {}
        """The graphs that each batch has run in."""

    def run(self, comparisons: Sequence[LogitComparison], given: Sequence[Prompt]) -> Json:
        if self._switch("is_idle"):
            raise InputError(
                "with these flags we compile nothing and capture no graph, so there is nothing to verify; "
                "give the flags that you serve with, such as -O3"
            )
        captured, distances = self._switch("captured"), list[Distance]()
        fault = self._against_eager(comparisons, distances)
        numbers = [i for i, prompt in enumerate(given, 1) if prompt in distances[-1].differing]
        is_only_given = bool(given) and len(distances) == len(comparisons)
        fault = fault or self._against_no_graph(comparisons[0], captured, distances)
        error, compared = max(distance.error for distance in distances), self._compared(distances)
        return {
            "level": self._facts["level"],
            "error": error if math.isfinite(error) else None,
            "unusual_errors": sorted(e for distance in distances for e in distance.unusual.values()),
            "differing_prompts": numbers if is_only_given else [],
            "finest_dtype": self._facts["finest_dtype"],
            "graphs_run": len(compared),
            "graphs_captured": len(captured),
            "graphs_not_run": [
                {"mode": graph[0], "tokens": graph[1], "adapters": graph[2]}
                for graph in captured
                if graph not in compared
            ],
            "not_compared": self._switch("gaps"),
            "fused_at_capture": self._switch("fused_at_capture"),
            "why_not_fused_at_capture": self._switch("why_not_fused_at_capture"),
            "fault": fault,
        }

    def _against_eager(
        self, comparisons: Sequence[LogitComparison], distances: list[Distance]
    ) -> Fault | None:
        for comparison in comparisons:
            with progress(f"Running the prompts at -O{self._facts['level']}"):
                distances.append(self._distance(comparison, graphs=None))
            if distances[-1].error > comparison.tolerance:
                with progress("They differ. Running them with no graphs"):
                    is_a_rewrite = self._fails(comparison, graphs=[])
                if not is_a_rewrite:
                    return self._blame_a_graph(comparison)
                what = "no rewrite or graph of ours: tracing the model is enough to change its logits"
                tracing = {"kind": "tracing", "what": what, "flag": "-cc.mode=NONE", "script": None}
                return self._blame_a_rewrite(comparison, graphs=[]) or tracing
        return None

    def _against_no_graph(
        self, like: LogitComparison, captured: Sequence[GraphName], distances: list[Distance]
    ) -> Fault | None:
        """-O0's engine is gone, and these sizes were not known then. This one has just agreed with it."""
        uncaptured = functools.cache(functools.partial(self._logits, []))
        plain = [graph for graph in captured if not graph[2]]  # no request of ours has an adapter
        # Where a batch's tokens part in a near tie, its later steps show nothing, so other tokens try again.
        for attempt in range(_TRIES_FOR_A_GRAPH):
            compared = self._compared(distances)
            if not (others := [graph for graph in plain if graph not in compared]):
                break
            rest = dataclasses.replace(like, batches=self._reaching(others, attempt), reference=uncaptured)
            with progress(f"Running the other {len(others)} graphs"):
                distances.append(self._distance(rest, graphs=others))
            if distances[-1].error > rest.tolerance:
                return self._blame_a_graph(rest, among=others)
            if distances[-1].followed.issuperset(rest.batches):
                break
        return None

    def _compared(self, distances: Sequence[Distance]) -> set[GraphName]:
        followed = (batch for distance in distances for batch in distance.followed)
        return {graph for batch in followed for graph in self._graphs_of.get(batch, ())}

    def _reaching(self, graphs: Sequence[GraphName], seed: int) -> list[Batch]:
        """A batch for each of these graphs."""
        mixed, decode = self._switch("sizes")
        return [
            self._batcher.decoding(with_padding(tokens // per_request, decode), seed)
            if per_request
            else self._batcher.prefilling(with_padding(tokens, mixed), seed)
            for _, tokens, _, per_request in graphs
        ]

    def _blame_a_graph(self, comparison: LogitComparison, among: Sequence[GraphName] | None = None) -> Fault:
        ran = (graph for batch in comparison.batches for graph in self._graphs_of.get(batch, ()))
        used = [graph for graph in dict.fromkeys(ran) if among is None or graph in among]
        if not used or not self._fails(comparison, used):
            what = "something that comes and goes: the same batches agreed when they ran again"
            return {"kind": "unsteady", "what": what, "flag": None, "script": None}

        def fails(graphs: Sequence[GraphName]) -> bool:
            with progress(f"Bisecting: {len(graphs)} of {len(used)} graphs"):
                return self._fails(comparison, graphs)

        mode, tokens, *_ = _first_at_fault(used, fails)
        mixed, decode = self._switch("sizes")
        mixed = [size for size in mixed if size != tokens]
        decode = [size for size in decode if size * self._facts["tokens_per_decode"] != tokens]
        other_modes = [graph for graph in used if graph[0] != mode]
        if (mixed or decode) and not fails([graph for graph in used if graph[1] != tokens]):
            flag = (
                sizes_flag.of(mixed, decode)
                if self._facts["has_decode_sizes"]
                else sizes_flag.of_one_list(mixed)
            )
        elif other_modes and not fails(other_modes):
            flag = f"-cc.cudagraph_mode={'PIECEWISE' if mode == 'FULL' else 'FULL_DECODE_ONLY'}"
        else:
            flag = "-cc.cudagraph_mode=NONE"
        is_fused = self._switch("fused_at_capture")
        if is_fused and (rewrite := self._blame_a_rewrite(comparison, used)):
            return rewrite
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
            # No rewrite is at fault, but holding ops back may be, which only a new start can show.
            "try_first": _NO_CAPTURE_FUSION if is_fused else None,
            "script": self._save(script),
        }

    def _blame_a_rewrite(self, comparison: LogitComparison, graphs: Sequence[GraphName]) -> Fault | None:
        """With no `graphs` it bisects Dynamo's rewrites, and with some, those that were made at capture."""
        sites = self._switch("allow_rewrites", None, at_capture := bool(graphs))

        def fails(allowed: Sequence[RewriteSite]) -> bool:
            with progress(f"Bisecting: {len(allowed)} of {len(sites)} rewrites"):
                self._switch("allow_rewrites", allowed, at_capture)
                return self._fails(comparison, graphs)

        # A fault that a new capture clears is the old graph's, and no rewrite's.
        if not sites or (at_capture and not self._fails(comparison, graphs)) or fails([]):
            return None
        rule, source = _first_at_fault(sites, fails)
        cases = self._switch("cases", (rule, source), at_capture)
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

    def _fails(self, comparison: LogitComparison, graphs: Sequence[GraphName]) -> bool:
        return self._distance(comparison, graphs).error > comparison.tolerance

    def _distance(self, comparison: LogitComparison, graphs: Sequence[GraphName] | None) -> Distance:
        return comparison.distance(functools.partial(self._logits, graphs))

    def _logits(self, graphs: Sequence[GraphName] | None, batch: Batch) -> Sequence[Request]:
        self._switch("allow_graphs", graphs)
        answers = self._engine.call("logits", batch, STEPS)
        if used := self._switch("take_used"):
            self._graphs_of[batch] = list(dict.fromkeys([*self._graphs_of.get(batch, ()), *used]))
        return answers

    def _switch(self, *args: object) -> Any:
        return self._engine.call("switch", *args)

    def _save(self, script: str) -> str | None:
        names = (self._args.out.expanduser() / f"reproduce_{i}.py" for i in itertools.count(1))
        try:
            write_atomically(path := next(name for name in names if not name.exists()), script)
        except OSError as error:
            print(f"ascend-compile: the script cannot be saved: {error}", file=sys.stderr)
            return None
        return str(path)


def _first_at_fault(items: Sequence[T], fails: Callable[[Sequence[T]], bool]) -> T:
    """Bisects for the first item that causes the failure."""
    return items[bisect.bisect_left(range(1, len(items)), True, key=lambda count: fails(items[:count]))]


def _read_prompts(path: Path) -> list[str]:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MOST_PROMPT_BYTES + 1)
        if len(data) > _MOST_PROMPT_BYTES:
            raise ValueError(f"it is larger than {_MOST_PROMPT_BYTES >> 20} MiB")
        if "\0" in (text := data.decode(json.detect_encoding(data))):
            raise ValueError("it is not text")
        # Spaces are part of a prompt, and so are the other marks at which `splitlines` would cut one.
        if not (texts := [line for line in re.split(r"\r\n?|\n", text) if line.strip()]):
            raise ValueError("it is empty")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read prompts from {path}: {error}") from error
    return texts


def _positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a positive number")
