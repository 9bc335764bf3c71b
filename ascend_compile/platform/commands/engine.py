"""An engine in this process, which `verify` and `bench` drive one batch at a time."""

import os
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from ascend_compile.platform.commands.flags import engine_config, refusals_of
from ascend_compile.platform.commands.vllm_types import EngineArgs

NEEDS_TEXT = "this command needs a model that generates text"
_WATCHED_TOKENS = 128


class OfflineEngine:
    """A vLLM engine that the caller steps itself."""

    def __init__(self, engine_args: EngineArgs) -> None:
        # Every request of a batch is then queued before its first step, so each run has the same steps.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm.v1.engine.llm_engine import LLMEngine

        engine_args.logprobs_mode, engine_args.max_logprobs = "raw_logits", _WATCHED_TOKENS
        self.config = engine_config(engine_args)
        with refusals_of(engine_args.model):
            if self.config.model_config.runner_type != "generate":
                raise ValueError(NEEDS_TEXT)
        self.adjust_config()
        start = time.perf_counter()
        self.engine = LLMEngine(self.config, self.executor_class(), log_stats=False)
        self.start_seconds = time.perf_counter() - start
        self._requests = 0

    def adjust_config(self) -> None:
        """Lets a subclass change settings that depend on the model, before the engine starts."""

    def executor_class(self) -> Any:
        from vllm.v1.executor import Executor

        return Executor.get_class(self.config)

    def submit(self, prompts: Sequence[Sequence[int]], count: int, **sampling: Any) -> list[str]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        names = [str(self._requests + i) for i in range(len(prompts))]
        self._requests += len(prompts)
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, **sampling}
        for name, prompt in zip(names, prompts, strict=True):
            params = SamplingParams(max_tokens=count, output_kind=RequestOutputKind.FINAL_ONLY, **greedy)
            self.engine.add_request(name, {"prompt_token_ids": list(prompt)}, params)
        return names

    def complete(self, prompts: Sequence[Sequence[int]], count: int, **sampling: Any) -> list[Any]:
        names, finished = self.submit(prompts, count, **sampling), dict[str, Any]()
        while self.engine.has_unfinished_requests():
            finished |= {output.request_id: output.outputs[0] for output in self.engine.step()}
        return [finished[name] for name in names]

    def logits(
        self, batches: Sequence[Sequence[Sequence[int]]], count: int
    ) -> list[list[tuple[int, list[float]]]]:
        """For each request and step: the token chosen, and the logits of a fixed sample of the vocabulary."""
        size = self.config.model_config.get_vocab_size()
        watched = random.Random(0).sample(range(size), min(size, _WATCHED_TOKENS))
        results = []
        for batch in batches:
            self.engine.reset_prefix_cache()
            for output in self.complete(batch, count, logprobs=len(watched), logprob_token_ids=watched):
                steps = zip(output.token_ids, output.logprobs, strict=True)
                results.append([(token, [step[i].logprob for i in watched]) for token, step in steps])
        return results

    def in_workers(self, function: Callable[..., Any], *args: Any) -> Any:
        """The first rank's result of `function(worker, *args)`."""
        return self.engine.collective_rpc(function, args=args)[0]

    def close(self) -> None:
        self.engine.engine_core.shutdown()
