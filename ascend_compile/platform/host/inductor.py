"""vLLM's stock passes, for `-cc.backend=inductor`, which is our baseline on the host."""

from typing import Any

from vllm.compilation.passes.pass_manager import PostGradPassManager


class _Nothing:
    def __call__(self, graph: Any) -> None:
        """Every op that the real pass repairs is one of the CUDA kernels in `torch.ops._C`, absent here."""

    def uuid(self) -> str:
        return "nothing"


class InductorPassManager(PostGradPassManager):
    def configure(self, config: Any) -> None:
        super().configure(config)
        self.fix_functionalization = _Nothing()
