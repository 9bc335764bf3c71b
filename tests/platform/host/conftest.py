import pytest

from tools.host import write_tiny_model


@pytest.fixture(scope="session")
def qwen3(tmp_path_factory):
    """vLLM has its own code for this model, with `vllm_ir` ops."""
    return write_tiny_model("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """vLLM runs transformers' code for this one."""
    return write_tiny_model("llama", tmp_path_factory.mktemp("llama"))
