"""An engine in this process, which every command that needs one drives step by step."""

import math
import os
import random
import time
from collections.abc import Callable, Sequence
from typing import Any

from ascend_compile.files import InputError
from ascend_compile.platform.commands import traffic
from ascend_compile.platform.commands.flags import engine_config
from ascend_compile.platform.commands.vllm_types import EngineArgs

_WATCHED_TOKENS = 128


class NoDecodeStep(InputError):
    """The model embeds or scores text, and generates none."""


class OfflineEngine:
    """A vLLM engine that the caller steps itself."""

    def __init__(self, engine_args: EngineArgs) -> None:
        # Every request of a batch is then queued before its first step, so each run has the same steps.
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm.v1.engine.llm_engine import LLMEngine

        engine_args.logprobs_mode, engine_args.max_logprobs = "raw_logits", _WATCHED_TOKENS
        self.config = engine_config(engine_args)
        if self.config.model_config.runner_type != "generate":
            raise NoDecodeStep(
                f"cannot use {engine_args.model}: this command needs a model that generates text"
            )
        self.adjust_config()
        start = time.perf_counter()
        self.engine = LLMEngine(self.config, self.executor_class(), log_stats=False)
        self.start_seconds = time.perf_counter() - start
        self.submitted = 0

    def adjust_config(self) -> None:
        """Lets a subclass change settings that depend on the model, before the engine starts."""

    def executor_class(self) -> type:
        from vllm.v1.executor import Executor

        return Executor.get_class(self.config)

    def submit(self, prompts: Sequence[Sequence[int]], count: int, **sampling: object) -> list[str]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        names = [str(self.submitted + i) for i in range(len(prompts))]
        self.submitted += len(prompts)
        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False, **sampling}
        for name, prompt in zip(names, prompts, strict=True):
            params = SamplingParams(max_tokens=count, output_kind=RequestOutputKind.FINAL_ONLY, **greedy)
            self.engine.add_request(name, {"prompt_token_ids": list(prompt)}, params)
        return names

    def complete(self, prompts: Sequence[Sequence[int]], count: int, **sampling: object) -> list[Any]:
        names, finished = self.submit(prompts, count, **sampling), dict[str, Any]()
        while self.engine.has_unfinished_requests():
            finished |= {output.request_id: output.outputs[0] for output in self.engine.step()}
        return [finished[name] for name in names]

    def serve_overlapping_requests(self, logprobs: bool = False) -> int:
        """Gives the count of steps, and raises if an answer is cut short or a logit is not finite."""
        model, tokens = self.config.model_config, random.Random(0)
        arrivals, lengths, counts = zip(*traffic.SCHEDULE, strict=True)
        wanted = [min(count, model.max_model_len // 2) for count in counts]

        def submit(i: int) -> str:
            length = min(lengths[i], model.max_model_len - wanted[i])
            prompt = tokens.choices(range(model.get_vocab_size()), k=length)
            return self.submit([prompt], wanted[i], logprobs=0 if logprobs else None)[0]

        outputs, steps = traffic.serve(self.engine, arrivals, submit)
        for (answer,), count in zip((each.outputs for each in outputs), wanted, strict=True):
            if (got := len(answer.token_ids)) != count:
                raise RuntimeError(f"a request got {got} of {count} tokens ({answer.finish_reason})")
            if not all(math.isfinite(x.logprob) for step in answer.logprobs or () for x in step.values()):
                raise RuntimeError(
                    "a request got logits that are not finite; `ascend-compile verify` finds the cause"
                )
        return steps

    def logits(self, batch: Sequence[Sequence[int]], count: int) -> list[list[tuple[int, list[float]]]]:
        """For each request and step: the token chosen, and the logits of a fixed sample and of that token.

        The chosen token has the highest logit, or a NaN, so it speaks for the rest of the vocabulary.
        """
        size = self.config.model_config.get_vocab_size()
        watched = random.Random(0).sample(range(size), min(size, _WATCHED_TOKENS))
        self.engine.reset_prefix_cache()
        answers = []
        for output in self.complete(batch, count, logprobs=len(watched), logprob_token_ids=watched):
            if len(output.token_ids) != count:
                raise RuntimeError(f"a request ended after {len(output.token_ids)} of its {count} tokens")
            steps = zip(output.token_ids, output.logprobs, strict=True)
            answers.append([(token, [step[i].logprob for i in (*watched, token)]) for token, step in steps])
        return answers

    def in_workers(self, function: Callable[..., object], *args: object) -> Any:
        """The first rank's result of `function(worker, *args)`."""
        return self.engine.collective_rpc(function, args=args)[0]

    def close(self) -> None:
        self.engine.engine_core.shutdown()
