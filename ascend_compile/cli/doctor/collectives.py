"""Times an all-reduce with and without HCCL_OP_EXPANSION_MODE=AIV, which most tutorials export."""

import os

from ascend_compile.cli.remote import EngineError
from ascend_compile.cli.replicas import Together, free_port
from ascend_compile.cli.terminal import progress
from ascend_compile.files import Json
from ascend_compile.standin.environment import Python

_MODE = "HCCL_OP_EXPANSION_MODE"
_MOST_SECONDS, _CLEAR_GAIN = 180, 0.95


def time_both_modes(ranks: int, width: int) -> Json:
    """A mode that fails or hangs has its cause in place of a time."""
    plain = Python(Python.ours().executable, {k: v for k, v in os.environ.items() if k != _MODE})
    found: Json = {"ranks": ranks, "exported": os.environ.get(_MODE)}
    for name, python in ("default", plain), ("AIV", plain.with_env({_MODE: "AIV"})):
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(ranks)}
        envs = [{**group, "RANK": str(rank)} for rank in range(ranks)]
        try:
            with (
                progress(f"Timing an all-reduce in HCCL's {name} mode"),
                Together(
                    "all_reduce:AllReduce", envs=envs, python=python, most_seconds=_MOST_SECONDS
                ) as all_,
            ):
                found[name] = {"us": round(all_.call("microseconds", width), 1), "failure": None}
        except EngineError as error:
            found[name] = {"us": None, "failure": str(error)}
    return found


def described(found: Json) -> str:
    what, default, aiv = f"An all-reduce of {found['ranks']} ranks", found["default"], found["AIV"]
    if failed := next((name for name in ("default", "AIV") if found[name]["failure"]), None):
        return f"{what} could not be timed in HCCL's {failed} mode: {found[failed]['failure']}"
    times = f"{what} takes {default['us']} us, and {aiv['us']} us with {_MODE}=AIV."
    if found["exported"] == "AIV":
        return times + " Try serving without it." * (default["us"] < _CLEAR_GAIN * aiv["us"])
    return times + " Try serving with it." * (aiv["us"] < _CLEAR_GAIN * default["us"])
