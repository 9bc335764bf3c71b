"""Says whether we take part in this process's vLLM, and on which platform."""

import os

from ascend_compile.files import InputError
from ascend_compile.options import OptionError


def choice() -> str:
    value = os.environ.get("ASCEND_COMPILE", "").strip().lower() or "auto"
    if value not in ("auto", "host", "off"):
        raise OptionError(f"ASCEND_COMPILE must be auto, host or off, not {value!r}")
    return value


def active_platform() -> str | None:
    """`host`, `ascend`, or None where we are off or vLLM runs on some other device."""
    if choice() == "off":
        return None
    from vllm.platforms import current_platform

    packages = {cls.__module__.partition(".")[0] for cls in type(current_platform).__mro__}
    return "ascend" if "vllm_ascend" in packages else "host" if "ascend_compile" in packages else None


def describe_platform() -> str:
    from vllm.platforms import current_platform

    return (
        active_platform()
        or f"{type(current_platform).__name__}, without ascend_compile (ASCEND_COMPILE={choice()})"
    )


def require_our_platform() -> None:
    """Stops a command that has nothing to do without our compiler."""
    if not active_platform():
        raise InputError(f"vLLM's platform is {describe_platform()}; ASCEND_COMPILE=host runs on any machine")
