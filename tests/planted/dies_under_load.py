"""A worker extension that makes every step of two or more requests fail, once the engine has started."""

from vllm_ascend.worker.worker import NPUWorker

_execute = NPUWorker.execute_model


def _execute_one_request_only(worker, step, *args, **kwargs):
    # vLLM's warm-up names its requests, and a command numbers them.
    if sum(name[0].isdecimal() for name in step.num_scheduled_tokens) > 1:
        raise RuntimeError("a planted fault")
    return _execute(worker, step, *args, **kwargs)


NPUWorker.execute_model = _execute_one_request_only


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
