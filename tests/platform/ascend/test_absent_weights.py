"""A norm that the model declares without a weight costs no multiplication by ones."""

import itertools

from tools.null_npu.engine import run_engine
from tools.null_npu.models import write_model

GEMMA_4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "global_head_dim": 128,
    "hidden_size_per_layer_input": 0,
}


def test_gemma_4s_attention_starts_with_one_kernel(tmp_path):
    model = write_model("gemma3", tmp_path / "model", **GEMMA_4)
    run = run_engine(tmp_path, model, optimization_level=1, max_num_seqs=1)
    launches = [name for graph in run.log.graphs() for name in graph]
    following = {after for name, after in itertools.pairwise(launches) if "rope_vnorm" in name}
    assert following == {"aclnnMatmul"}  # the next piece's first
