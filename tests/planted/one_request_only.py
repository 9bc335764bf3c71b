"""Importing this makes the engine start well, and fail when a request joins another."""

from ascend_compile.platform.host.worker import HostWorker

_execute = HostWorker.execute_model


def _execute_one(worker, step, *args, **kwargs):
    is_served = not any("warmup" in name for name in step.num_scheduled_tokens)
    if is_served and len(step.num_scheduled_tokens) > 1:
        raise RuntimeError("a second request arrived")
    return _execute(worker, step, *args, **kwargs)


HostWorker.execute_model = _execute_one


class Extension:
    """Naming this as vLLM's worker extension has each worker import the module."""
