"""The entry points that vLLM loads. They run in every process, and import little unless we take part."""

import logging
import multiprocessing
import sys

from ascend_compile.platform import compat, patching
from ascend_compile.platform.selection import active_platform, choice

logger = logging.getLogger(__name__)

HOST_PLATFORM = "ascend_compile.platform.host.platform.HostPlatform"
_HOST_PLUGIN = "ascend_compile_host"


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
    if not (platform := active_platform()):
        return
    logging.getLogger("ascend_compile").parent = logging.getLogger("vllm")  # its level, format and handlers
    reason = compat.obstacle(platform, _vllm_version()) or _apply_patches(platform)
    if multiprocessing.parent_process() is None:  # every worker comes to the same conclusion
        if reason:
            logger.warning("ascend_compile cannot attach, so vLLM runs without it: %s", reason)
        elif warning := compat.caution(_vllm_version()):
            logger.warning("%s", warning)


def _apply_patches(platform: str) -> str | None:
    """Applies all the patches that precede an engine, or applies none and says why."""
    from ascend_compile.platform import metrics
    from ascend_compile.platform.ascend import hooks
    from ascend_compile.platform.config import user_settings

    patches = [user_settings.keep_pass_switches, metrics.count_steps, metrics.describe_the_engines]
    if platform == "ascend":
        patches.append(hooks.with_our_compiler)
    if not (reason := patching.incompatibility(patches)):
        patching.apply(patches)
    return reason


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
