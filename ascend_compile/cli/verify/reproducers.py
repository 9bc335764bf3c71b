"""Scripts that show what `verify` found, without the model's weights. They use only our public surface."""

import pprint
import re
from collections.abc import Sequence

from ascend_compile.files import Json

_IMPORTS = {
    r"torch\.ops\.vllm_ir\.": "import vllm.ir.ops",
    r"torch\.ops\.npu\.": "import torch_npu",
}
_VLLM_ASCEND = """import vllm_ascend.ops
from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton
from vllm_ascend.utils import enable_custom_op

enable_custom_op()
init_device_properties_triton()"""

_REWRITE = '''\
"""Compiles the nodes that one rewrite replaces, and exits with 1 if they then differ from eager."""

import importlib
import sys
import tempfile
from math import inf, nan

import torch
from torch import device
{imports}

for plugin in {plugins!r}:
    importlib.import_module(plugin)
OPTIONS, TOLERANCE, CASES = {options!r}, {tolerance!r}, []


{cases}


def make(shape, stride, dtype, is_weight, where, scale):
    flat = torch.randn(1 + sum((n - 1) * step for n, step in zip(shape, stride)))
    flat = flat * (1 if is_weight else scale) if dtype.is_floating_point else flat.abs() % 8
    tensor = flat.to(where, dtype).as_strided(shape, stride)
    return torch.nn.Parameter(tensor, False) if is_weight else tensor


torch.manual_seed(0)
worst, cache = 0.0, tempfile.TemporaryDirectory()
for forward, where, layouts in CASES:
    compiled = torch.compile(forward, backend="ascend", options={{**OPTIONS, "cache_dir": cache.name}})
    for scale in 1e-3, 1, 30:
        inputs = [make(*layout, where, scale) for layout in layouts]
        with torch.no_grad():
            for want, got in zip(forward(*[x.clone() for x in inputs]), compiled(*inputs)):
                if want is not None:
                    error = (got.float() - want.float()).norm() / want.float().norm().clamp_min(1e-30)
                    worst = max(worst, error.nan_to_num(inf).item())
print(f"The largest relative error is {{worst:.3g}}, and the tolerance is {{TOLERANCE}}.")
sys.exit(worst > TOLERANCE)
'''

_GRAPH = '''\
"""Runs the batches that differed on random weights, with every replay checked against an eager run."""

import os
import pathlib
import tempfile

FLAGS = {flags!r}
BATCHES, STEPS = {batches}, {steps}
CONFIG = {config}

if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    with tempfile.TemporaryDirectory() as folder:
        pathlib.Path(folder, "config.json").write_text(CONFIG)
        flags = [*FLAGS, "--model", folder, "--load-format=dummy", "--skip-tokenizer-init"]
        args = EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags))
        args.compilation_config.inductor_compile_config.setdefault("ascend_compile", {{}})["check"] = True
        engine = LLMEngine.from_engine_args(args)
        for b, batch in enumerate(BATCHES):
            for i, prompt in enumerate(batch):
                params = SamplingParams(temperature=0, max_tokens=STEPS, ignore_eos=True, detokenize=False)
                engine.add_request(f"{{b}}.{{i}}", {{"prompt_token_ids": prompt}}, params)
            while engine.has_unfinished_requests():
                engine.step()
    print("Every replay equalled an eager run.")
'''


def rewrite_script(cases: Sequence[Json], plugins: Sequence[str], level: int, tolerance: float) -> str:
    def case(code: str, device: str, inputs: list[Json]) -> str:
        layouts = "".join(
            f"    ({x['shape']}, {x['stride']}, {x['dtype']}, {x['is_weight']}),\n" for x in inputs
        )
        return f"{code}\n\n\nCASES.append((forward, {device!r}, [\n{layouts}]))"

    text = "\n\n\n".join(case(**each) for each in cases)
    imports = [line for pattern, line in _IMPORTS.items() if re.search(pattern, text)]
    if cases[0]["device"] == "npu" and re.search(r"torch\.ops\.(vllm|vllm_ir|_C_ascend)\.", text):
        imports.append(_VLLM_ASCEND)
    return _REWRITE.format(
        imports="\n".join(imports),
        plugins=list(filter(None, plugins)),
        options={
            "level": level,
            "self_check": False,
            "enable": ["pack_weights" if level == 3 else "fold_weights"],
        },
        tolerance=tolerance,
        cases=text,
    )


def graph_script(flags: Sequence[str], config: str, batches: Sequence[object], steps: int) -> str:
    return _GRAPH.format(
        flags=list(flags), batches=batches, steps=steps, config=f"(\n{pprint.pformat(config)}\n)"
    )
