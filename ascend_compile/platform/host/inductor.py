"""vLLM's stock passes, for `-cc.backend=inductor`, which is our baseline on the host."""

from vllm.compilation.passes.pass_manager import PostGradPassManager

from ascend_compile.platform.vllm_types import VllmConfig


class _Nothing:
    """A pass that does nothing."""

    def __call__(self, graph: object) -> None:
        """Every op that the real pass repairs is one of the CUDA kernels in `torch.ops._C`, absent here."""

    def uuid(self) -> str:
        return "nothing"


class InductorPassManager(PostGradPassManager):
    """vLLM's pass manager, less the one pass that needs CUDA's ops."""

    def configure(self, config: VllmConfig) -> None:
        super().configure(config)
        self.fix_functionalization = _Nothing()
