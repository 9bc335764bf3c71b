import json

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from ascend_compile.fx import codec


def test_a_graph_survives_json():
    def function(x):
        left, right = x.split([1, 3], -1)
        return torch.full((4, 1), -torch.inf).maximum(left), right.to(torch.float16) + torch.tensor([1, 2, 3])

    x = torch.randn(4, 4)
    stored = json.dumps(codec.encode(make_fx(function)(x)))
    torch.testing.assert_close(tuple(codec.decode(json.loads(stored))(x)), function(x))


@pytest.mark.parametrize(
    "entry",
    [
        ["call", "os.system", ["true"], {}],
        ["call", "eval", ["1"], {}],
        ["call", "aten.sin.__class__", [], {}],
        ["call", "aten.sin.default", [], {"x=print(1), y": 1}],
        ["call", "aten.sin.default", [{"torch": "load"}], {}],
    ],
)
def test_a_stored_graph_can_call_only_torch_ops(entry):
    with pytest.raises(ValueError):
        codec.decode([["input"], entry, ["output", {"node": 1}]])
