import re
from pathlib import Path

import pytest
import torch

from ascend_compile.backend.catalogue import catalogue
from ascend_compile.options import OptionError, Options
from tests.support.commands import ROOT


def test_the_manual_lists_every_option_and_rule():
    page = (ROOT / "docs/settings.md").read_text()
    names = [*Options().as_json(), *catalogue().levels]
    assert [name for name in names if not re.search(rf"^\|[^|]*`{name}`", page, re.MULTILINE)] == []


def test_text_from_a_command_line_means_the_same_as_python_values():
    text = {"level": "3", "check": "True", "disable": "rope, swiglu", "dump_dir": "out"}
    values = {"level": 3, "check": True, "disable": ["swiglu", "rope"], "dump_dir": Path("out")}
    wanted = Options(3, frozenset({"rope", "swiglu"}), Path("out").absolute(), check=True)
    assert Options.parse(text, catalogue().levels) == Options.parse(values, catalogue().levels) == wanted


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"levl": 2}, "unknown option 'levl'; did you mean 'level'"),
        ({"disable": ["add_rmsnorm"]}, "unknown rule 'add_rmsnorm'; did you mean 'add_rms_norm'"),
        ({"executor": "torch_air"}, "did you mean 'torchair'"),
        ({"level": 4}, "must be 0, 1, 2 or 3"),
        ({"level": True}, "must be 0, 1, 2 or 3"),
        ({"check": "maybe"}, "must be true or false"),
        ({"max_graphs": 0}, "positive"),
        ({"disable": 3}, "list of rule names"),
        ({"cache_dir": ""}, "folder's path"),
        ("level=3", "NAME=VALUE"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(OptionError, match=message):
        Options.parse(given, catalogue().levels)


def test_kernels_are_not_trusted_on_a_device_that_computes():
    with pytest.raises(Exception, match="self_check=trust is for the null NPU only"):
        torch.compile(torch.relu, backend="ascend", options={"self_check": "trust"})(torch.ones(2))
