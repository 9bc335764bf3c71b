"""Compare the levels with the platform's own compiler: speed, start-up, compile time and memory."""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import math
import shlex
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ascend_compile.cli.bench.result import FORMAT, Result, chart, print_result, read_estimates, read_result
from ascend_compile.cli.bench.servers import race_servers
from ascend_compile.cli.remote import EngineError, add_model_argument
from ascend_compile.cli.replicas import Engines, Together
from ascend_compile.cli.terminal import progress
from ascend_compile.files import InputError, Json, write_atomically
from ascend_compile.standin import environment
from ascend_compile.timing.chips import CHIPS, chip_of
from ascend_compile.tolerances import LOGITS, typical_error

_BATCHES = 1, 8, 32
_MOST_TURNS = 1000
_FULL = 0.7
"""Of the device's memory, by the peak at -O0. Graphs and communicators need the rest."""
_STEPS, _CONTEXT, _LONG_CONTEXT, _PREFILL = 8, 16, 2000, 512


@dataclass(frozen=True)
class _Contender:
    """The settings of one engine in the comparison."""

    level: int = 3
    without: str | None = None
    config: Json = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)


_OURS = {
    **{f"O{level}": _Contender(level) for level in range(4)},
    **{
        f"no-{feature}": _Contender(without=feature)
        for feature in ("graphs", "fusion", "packing", "planning")
    },
}
_BASELINES = {
    "host": ("inductor", _Contender(config={"backend": "inductor"})),
    "ascend": ("vllm-ascend", _Contender(env={"ASCEND_COMPILE": "off"})),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    names = [*_OURS, "baseline"]
    parser.add_argument(
        "--only",
        type=_contenders,
        default=names,
        metavar="A,B",
        help=f"which to run beside O0. Of: {', '.join(names)}",
    )
    parser.add_argument(
        "--rounds", type=_count, default=5, metavar="N", help="turns for each contender (default: 5)"
    )
    parser.add_argument(
        "--starts", type=_count, default=2, metavar="N", help="cold and warm starts of each (default: 2)"
    )
    parser.add_argument(
        "--out", type=Path, default=Path(), metavar="DIR", help="where the JSON and the chart go"
    )
    parser.add_argument(
        "--servers",
        nargs=2,
        metavar=("STOCK", "OURS"),
        help="compare two running servers, by their URLs. MODEL is then the name that they serve",
    )
    parser.add_argument(
        "--in-turn",
        action="store_true",
        help="run one engine at a time, as bench does by itself where they do not fit together",
    )
    parser.add_argument("--compare", type=Path, metavar="JSON", help="an earlier result")
    parser.add_argument(
        "--estimate",
        type=Path,
        metavar="JSON",
        help="from `estimate --json`, to print beside the measurement",
    )


def run(args: argparse.Namespace) -> int:
    if args.servers and args.engine_flags:
        raise InputError(f"--servers starts no engine, so it cannot use {' '.join(args.engine_flags)}")
    earlier, out = args.compare and read_result(args.compare.expanduser()), args.out.expanduser()
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"cannot write the result to {out}: {error}") from error
    estimates = args.estimate and read_estimates(args.estimate.expanduser(), _CONTEXT)
    try:
        result = race_servers(args.model, args.servers, args.rounds) if args.servers else _Race(args).run()
    except _ContenderDied as death:
        print(f"ascend-compile: {death}", file=sys.stderr)
        return 1
    result["estimates"] = estimates or result["estimates"]
    stem = out / f"bench_{datetime.datetime.now():%Y%m%d_%H%M%S}"
    write_atomically(stem.with_suffix(".json"), json.dumps(result, indent=1) + "\n")
    write_atomically(stem.with_suffix(".svg"), chart(result))
    if args.json:
        print(json.dumps(result, indent=1))
    else:
        print_result(result, earlier)
        if result["baseline"] == _BASELINES["ascend"][0] and not result["estimates"]:
            flags = shlex.join([args.model, *args.engine_flags])
            print(
                "To see the estimate beside these times, pass --estimate with the output of:\n"
                f"ascend-compile estimate {flags} --context {_CONTEXT} --json"
            )
        print(f"\n{stem}.json\n{stem}.svg")
    errors = () if args.servers else result["errors"].values()
    return any(error is None or error > result["tolerance"] for error in errors)


class _ContenderDied(Exception):
    """An engine started, and then failed under requests. That is a finding, and no fault of the input."""


class _Race:
    """Starts every contender, and has them take turns at each measure."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._measures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self._estimates: dict[str, dict[str, list[float]]] = defaultdict(dict)
        self._computes, self._engines = True, Engines()
        self._logits: Json = {}

    def run(self) -> Result:
        # Untimed, so that no contender pays for the download, the host's kernels or a cold disk.
        with progress("Loading the model once"), self._start(_OURS["O0"], {}) as first:
            facts = first.call("describe")
        self._computes, is_stand_in = (
            not facts["is_null"],
            facts["device"] == "ascend" and environment.is_loaded(),
        )
        baseline, theirs = _BASELINES[facts["device"]]
        chosen = {name: each for name, each in _OURS.items() if name in ("O0", *self._args.only)}
        chosen |= {baseline: theirs} if "baseline" in self._args.only else {}
        if facts["device"] == "ascend":
            chosen.pop("no-packing", None)  # weight layouts are vllm-ascend's
        in_turn = self._args.in_turn or is_stand_in or facts["memory_share"] * len(chosen) > _FULL
        for group in [{name: each} for name, each in chosen.items()] if in_turn else [chosen]:
            self._measure(group, facts, is_stand_in)
        stand_in = "the simulated NPU" if self._computes else "the null NPU"
        packages = ("ascend-compile", "torch", "torch-npu", "vllm", "vllm-ascend")
        return {
            "format": FORMAT,
            "model": self._args.model,
            "flags": self._args.engine_flags,
            "machine": stand_in if is_stand_in else f"{facts['device']} ({facts['name']})",
            "versions": {
                name: each.version
                for name in packages
                for each in importlib.metadata.distributions(name=name)
            },
            **{name: facts[name] for name in ("dtype", "is_null")},
            "is_simulated": is_stand_in and self._computes,
            "baseline": baseline,
            "tolerance": LOGITS[facts["dtype"]],
            "in_turn": in_turn,
            "errors": self._errors() if self._computes else dict.fromkeys(chosen, 0.0),
            "measures": self._measures,
            "estimates": self._estimates,
        }

    def _measure(self, group: dict[str, _Contender], facts: Json, is_stand_in: bool) -> None:
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            engines = {
                name: stack.enter_context(engine)
                for name, engine in self._starts(group, Path(scratch), is_stand_in)
            }
            for name, engine in engines.items():
                with progress(f"Serving overlapping requests with {name}"), _watching(name):
                    engine.call("serve_overlapping_requests")
                    self._logits[name] = engine.call("sample_logits") if self._computes else None
            (self._count if is_stand_in else self._race)(engines, facts)

    def _starts(
        self, chosen: dict[str, _Contender], scratch: Path, is_stand_in: bool
    ) -> Iterator[tuple[str, Together]]:
        """Times the starts, and yields each contender's last engine. An ablation's starts are not timed."""
        for turn in reversed(range(self._args.starts)):
            for name, contender in chosen.items():
                caches = {
                    variable: str(scratch / f"{name}-{turn}" / variable)
                    for variable in ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR")
                }
                if contender.without:
                    kinds = [] if turn else ["untimed"]
                else:
                    kinds = ["cold"] if is_stand_in else ["cold", "warm"]
                for kind in kinds:
                    with progress(
                        f"Starting {name} ({kind}, {self._args.starts - turn} of {self._args.starts})"
                    ):
                        began = time.perf_counter()
                        engine = self._start(contender, caches)
                        seconds = time.perf_counter() - began
                    facts = engine.call("describe")
                    if kind != "untimed" and not is_stand_in:
                        self._note(f"{kind}_start", name, seconds)
                        self._note(f"{kind}_engine", name, facts["start_seconds"])
                    if kind == "cold" and contender.level:
                        self._note("compile", name, facts["compile_seconds"])
                        self._note("backend", name, facts["backend_seconds"])
                    if turn or kind != kinds[-1]:
                        with engine:
                            continue
                    yield name, engine

    def _errors(self) -> dict[str, float | None]:
        errors = {
            name: max(map(typical_error, each, self._logits["O0"])) for name, each in self._logits.items()
        }
        return {name: error if math.isfinite(error) else None for name, error in errors.items()}

    def _count(self, engines: dict[str, Together], facts: Json) -> None:
        """A stand-in gives the same figures each time, so it needs one round."""
        for name, engine in engines.items():
            with progress(f"Counting {name}'s launches"), _watching(name):
                for n in (n for n in _BATCHES if n <= facts["most_requests"]):
                    step = engine.call("estimate", n, _CONTEXT)
                    self._note("launches" if n == 1 else f"launches_{n}", name, step.launches)
                    if chip_of(facts["name"]) in CHIPS:
                        self._estimates[f"decode_{n}"][name] = [
                            us / 1e6 for us in (step.step_us, *step.range_us)
                        ]
                    if self._computes:
                        self._note(
                            f"decode_{n}", name, engine.call("decode_by_the_devices_clock", n, _CONTEXT)
                        )

    def _race(self, engines: dict[str, Together], facts: Json) -> None:
        tasks: Json = {
            f"decode_{n}": ("decode", n, _CONTEXT, _STEPS) for n in _BATCHES if n <= facts["most_requests"]
        }
        tasks["model_part"] = "model_part", _CONTEXT, _STEPS
        if facts["most_tokens"] > _PREFILL:
            tasks["prefill"] = "prefill", _PREFILL
        if facts["most_tokens"] > _LONG_CONTEXT + 2 * _STEPS:
            tasks["decode_long"] = "decode", 1, _LONG_CONTEXT, _STEPS
        floor_beside = "O0" in engines and ("O3" if "O3" in engines else "O0")
        for turn in range(self._args.rounds):
            with progress(f"Round {turn + 1} of {self._args.rounds}"):
                for measure, task in tasks.items():
                    for name, engine in list(engines.items())[:: -1 if turn % 2 else 1]:
                        if measure == "model_part" and name == floor_beside:
                            self._note(
                                "floor", "O0", engines["O0"].call("probe", "seconds_to_read_the_weights")
                            )
                        with _watching(name):
                            self._note(measure, name, engine.call(*task))
        for name, engine in engines.items():
            for kind, size in engine.call("probe", "memory").items():
                self._note({"graphs": "graph_memory", "peak": "peak_memory"}[kind], name, size)

    def _start(self, contender: _Contender, env: dict[str, str]) -> Together:
        how = contender.level, contender.config, contender.without, self._computes
        # A stand-in times no prefill, and the simulated NPU takes minutes to warm up for a long one.
        flags = ["--max-num-batched-tokens=256"] * environment.is_loaded() + self._args.engine_flags
        python = environment.Python.ours().with_env(env | contender.env)
        return self._engines.start("bench:BenchedEngine", self._args.model, flags, *how, python=python)

    def _note(self, measure: str, name: str, value: float | None) -> None:
        if value is not None:
            self._measures[measure][name].append(value)


@contextlib.contextmanager
def _watching(name: str) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        raise _ContenderDied(f"{name} started, but did not serve: {error}") from error


def _contenders(text: str) -> list[str]:
    names = [
        "baseline" if name in dict(_BASELINES.values()) else name.lstrip("-")
        for name in text.replace(",", " ").split()
    ]
    if unknown := [name for name in names if name not in (*_OURS, "baseline")]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(_OURS)} and baseline")
    return names


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10 and 0 < int(text) <= _MOST_TURNS):
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not a positive whole number up to {_MOST_TURNS}")
    return int(text)
