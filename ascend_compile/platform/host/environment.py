"""What the host platform needs in place before vLLM defines its first Triton kernel."""

import os


def prepare_environment() -> None:
    # vLLM's own kernels then run in Triton's interpreter. With no visible GPU, it expects no driver.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # OpenMP's threads do not survive a fork.
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
