"""The entry points that vLLM loads. They run in every process, and import little unless we take part."""

import logging
import multiprocessing
import os
import sys

from ascend_compile.options import OptionError
from ascend_compile.platform import compat, patches

logger = logging.getLogger(__name__)

HOST_PLATFORM = "ascend_compile.platform.host.platform.HostPlatform"
_HOST_PLUGIN = "ascend_compile_host"


def choice() -> str:
    value = os.environ.get("ASCEND_COMPILE", "").strip().lower() or "auto"
    if value not in ("auto", "host", "off"):
        raise OptionError(f"ASCEND_COMPILE must be auto, host or off, not {value!r}")
    return value


def offer_host_platform() -> str | None:
    if choice() == "off" or (choice() == "auto" and _another_platform_is_active()):
        return None
    if reason := compat.obstacle("host", _vllm_version()):
        logger.warning("ascend_compile does not offer its host platform: %s", reason)
        return None
    from ascend_compile.platform.host.environment import prepare_environment

    prepare_environment()
    return HOST_PLATFORM


def attach() -> None:
    if choice() == "off" or not (platform := active_platform()):
        return
    logging.getLogger("ascend_compile").parent = logging.getLogger("vllm")  # its level, format and handlers
    wanted = patches.FRONT_END + patches.ASCEND * (platform == "ascend")
    reason = compat.obstacle(platform, _vllm_version()) or patches.obstacle(wanted)
    if multiprocessing.parent_process() is None:  # every worker comes to the same conclusion
        if reason:
            logger.warning("ascend_compile cannot attach, so vLLM runs without it: %s", reason)
        elif warning := compat.caution(_vllm_version()):
            logger.warning("%s", warning)
    if not reason:
        patches.apply(wanted)


def active_platform() -> str | None:
    """`host`, `ascend`, or None where vLLM runs on some other device."""
    from vllm.platforms import current_platform

    packages = {cls.__module__.partition(".")[0] for cls in type(current_platform).__mro__}
    return "host" if "ascend_compile" in packages else "ascend" if "vllm_ascend" in packages else None


def describe_platform() -> str:
    from vllm.platforms import current_platform

    ours = choice() != "off" and active_platform()
    return ours or f"{type(current_platform).__name__}, without ascend_compile (ASCEND_COMPILE={choice()})"


def _vllm_version() -> str:
    import vllm.version

    return str(vllm.version.__version__)


def _another_platform_is_active() -> bool:
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    detectors = {
        **sys.modules["vllm.platforms"].builtin_platform_plugins,
        **load_plugins_by_group(PLATFORM_PLUGINS_GROUP),
    }
    for name, detect in detectors.items():
        try:
            if name != _HOST_PLUGIN and detect():
                return True
        except Exception:  # vLLM makes the same call, logs the error, and counts the platform as absent
            continue
    return False
