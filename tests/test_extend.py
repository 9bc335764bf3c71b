"""A package of someone else's adds an op, a rule and a kernel."""

import sys
from importlib.metadata import EntryPoint

import pytest
import torch

from ascend_compile.backend.catalogue import ENTRY_POINTS, ExtensionError, catalogue, load
from ascend_compile.cache import source_digest
from ascend_compile.cli import main
from tests.support.commands import ROOT
from tests.support.compiling import rms
from tests.support.extensions import install_the_example

EXAMPLE = (ROOT / "examples/sigmoid_gate/sigmoid_gate.py").read_text()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    install_the_example(folder := tmp_path_factory.mktemp("extension"))
    return folder / "site"


@pytest.fixture
def install(site, monkeypatch):
    """Call it with the source that the installed example is to have, as if in a new process."""

    def forget():
        sys.modules.pop("sigmoid_gate", None)
        catalogue.cache_clear()
        source_digest.cache_clear()
        torch._dynamo.reset()

    def install(source=EXAMPLE):
        (site / "sigmoid_gate.py").write_text(source)
        forget()

    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for compiled in site.glob("__pycache__/*"):
        compiled.unlink()
    yield install
    forget()


def gated(trial, **options):
    return trial(lambda x, gate: x * torch.sigmoid(gate), *torch.randn(2, 5, 32), **options)


def test_it_fires_with_remarks_a_dump_and_a_switch(install, trial):
    install()
    assert gated(trial).kernels == ["sigmoid_gate.run"] and trial.outcome.report["graphs"]
    assert "ops.sigmoid_gate(" in (trial.dump / "piece_0_2_fused.py").read_text()
    assert not gated(trial, disable="sigmoid_gate").fused and not gated(trial, level=1).fused
    mixed = trial(lambda x, gate: x * gate.double().sigmoid(), *torch.randn(2, 5, 32))
    assert mixed.why("sigmoid_gate") == "the gate has another dtype"


def test_its_code_is_part_of_the_cache_key(install, trial):
    statuses = []
    for source in EXAMPLE, EXAMPLE, EXAMPLE + "# edited\n":
        install(source)
        statuses.append(gated(trial).report["cache"])
    assert [each["status"] for each in statuses] == ["miss", "hit", "miss"]
    assert statuses[2]["reason"] == "the code of extension sigmoid_gate changed"


def test_the_self_check_and_doctor_catch_a_wrong_kernel(install, trial, capfd, monkeypatch):
    install(EXAMPLE.replace(".sigmoid().mul_(x)", ".tanh().mul_(x)"))
    assert "sigmoid_gate.run failed its self-check" in gated(trial).why("sigmoid_gate")
    monkeypatch.setattr("ascend_compile.platform.selection.describe_platform", lambda: "host")
    assert main(["doctor"]) == 1
    assert ["sigmoid_gate.run", "failed"] in [
        line.split()[:2] for line in capfd.readouterr().out.splitlines()
    ]


def test_a_kernel_that_writes_to_its_argument_is_refused(install, trial):
    install(EXAMPLE.replace("gate.expand_as(x).sigmoid().mul_(x)", "x.mul_(gate.sigmoid())"))
    assert "writes to an argument" in gated(trial).why("sigmoid_gate")


OWN_KERNEL = """
import torch
from ascend_compile.extend import *

@torch.library.custom_op("theirs::norm", mutates_args=())
def norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.rms_norm(x, x.shape[-1:], weight, eps)

norm.register_fake(lambda x, weight, eps: torch.empty_like(x))

@kernel(ops.rms_norm, device="host", limits=[lambda args, site: require(len(args["weight"]) == 32, "wide")])
def run(x, weight, eps, offset, dtype):
    return (norm(x, weight + offset if offset else weight, eps),)
"""


def test_its_kernel_for_an_op_of_ours_comes_first_within_its_limits_and_is_captured(install, trial):
    install(OWN_KERNEL)
    narrow, wide = (
        trial(rms, torch.randn(5, width), torch.randn(width), dynamic=False) for width in (32, 64)
    )
    assert (narrow.kernels, wide.kernels) == (["sigmoid_gate.run"], ["host::rms_norm"])
    assert narrow.report["graphs"] and not narrow.why("capture")


def test_a_rule_can_follow_one_of_ours(install):
    install(EXAMPLE.replace("level=2", 'level=2, after="add_rms_norm"'))
    fusions = [rule.name for rule in catalogue().rules if rule.kind == "fuse"]
    assert fusions[:3] == ["add_rms_norm", "sigmoid_gate", "add_layer_norm"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("import torch", "import no_such_module", "No module named 'no_such_module'"),
        ('fuse("sigmoid_gate"', 'fuse("swiglu"', "a rule named swiglu exists already"),
        ('fuse("sigmoid_gate"', 'fuse("a gate"', "must be one word"),
        ('"aten::mul", level', '"mul", level', "names such as aten::mul"),
        ("level=2", "level=0", "a level from 1 to 4"),
        ("level=2", 'level=2, after="swigul"', "follows swigul, which is no earlier rule"),
        ('device="host"', 'device="cuda"', "must be ascend or host"),
        ('"A3"', '"A9"', "must be among A2, A3"),
        ("def run(x, gate)", "def run(x, y)", "must take the arguments of sigmoid_gate"),
        ('device="ascend"', 'device="host"', "two kernels have one name"),
        (
            '@op({"x": Layout((16, 1024)), "gate": Layout((16, 1024))})',
            "@op()",
            "needs an @op with an example",
        ),
        (EXAMPLE, "", "declares no rule and no kernel"),
    ],
    ids=lambda value: value[:24],
)
def test_a_broken_extension_is_named(install, trial, old, new, cause):
    install(EXAMPLE.replace(old, new))
    with pytest.raises(
        Exception, match=rf"the extension sigmoid_gate .* is broken: .*{cause}.*uninstall sigmoid-gate"
    ):
        gated(trial)


def test_an_entry_point_must_name_a_module():
    with pytest.raises(ExtensionError, match="must name a module"):
        load([EntryPoint("mine", "json:loads", ENTRY_POINTS)])
