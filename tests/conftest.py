"""Folders named `ascend` run in npu, `stable` and `oldest` in their own, and the rest on the host."""

import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support.compiling import Trial
from tools.forked import Forked

if Path(sys.prefix).name == "npu":
    from tests.support.ascend_fixtures import *  # noqa: F403
    from tests.support.ascend_fixtures import _real_schemas  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# The C kernels are then built once for each environment, and the user's own cache is left alone.
os.environ["XDG_CACHE_HOME"], os.environ["HF_HOME"] = (
    str(Path(sys.prefix, "cache")),
    os.environ.get("HF_HOME")
    or str(Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface").expanduser()),
)


def pytest_ignore_collect(collection_path, config):
    folders = collection_path.relative_to(config.rootpath).parts
    needs = next(
        (name for name in ("stable", "oldest") if name in folders), "npu" if "ascend" in folders else "host"
    )
    if needs != "host" or collection_path.name.startswith("test_"):
        return needs != Path(sys.prefix).name or None
    return None


def pytest_pyfunc_call(pyfuncitem):
    """A test that takes a forked engine runs in that engine's process, and is given the engine itself."""
    args = {name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}
    for name, value in args.items():
        if isinstance(value, Forked):
            del args[name]
            value.call(_run_test, pyfuncitem.obj, name, args)
            return True
    return None


def _run_test(engine, test, name, args):
    test(**{name: engine}, **args)


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch._dynamo.reset()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_config_is_left_behind():
    yield
    if config := sys.modules.get("vllm.config"):
        assert config.get_current_vllm_config_or_none() is None


@pytest.fixture
def trial(tmp_path):
    return Trial(tmp_path)
