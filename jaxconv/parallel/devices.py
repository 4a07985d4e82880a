"""Finding the devices, or making them on a machine without accelerators."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec

import jax

from jaxconv.errors import UserError, nearest

# CPU devices share cores, so one may be minutes late for a collective; XLA allows it 40 seconds.
_PATIENT_COLLECTIVES = (
    "--xla_cpu_collective_call_warn_stuck_timeout_seconds=600 "
    "--xla_cpu_collective_call_terminate_timeout_seconds=3600"
)


def find_devices(
    count: int | None = None, cpu_default: int = 1, processes: int = 1
) -> list[jax.Device]:
    """`count` devices over all processes, or all. CPU devices must be made before JAX starts.

    >>> len(jaxconv.find_devices(1))
    1
    """
    if count and count % processes:
        raise UserError(
            f"--devices {count} does not divide over {processes} processes: "
            f"use {nearest(count, processes)}"
        )
    if (wanted := (count or cpu_default) // processes) > max(
        jax.config.values["jax_num_cpu_devices"], 1
    ):
        with suppress(RuntimeError):  # JAX has started: the check below says what is there
            jax.config.update("jax_num_cpu_devices", wanted)
            if not may_have_accelerators():
                _add_xla_flags(_PATIENT_COLLECTIVES)
    devices = jax.devices()
    if count and count > len(devices):
        cure = f"ask for at most {len(devices)}"
        if devices[0].platform == "cpu":
            cure = (
                f"call jax.config.update('jax_num_cpu_devices', {count}) before JAX is first used"
            )
        raise UserError(f"{count} devices were asked for and JAX has {len(devices)}: {cure}")
    if count is None:
        return devices
    by_process = (jax.local_devices(process_index=rank) for rank in range(processes))
    return [device for local in by_process for device in local[: count // processes]]


def may_have_accelerators() -> bool:
    """It is told from the settings and the packages, without starting a backend."""
    if platforms := jax.config.values["jax_platforms"]:
        return not platforms.startswith("cpu")
    return any(map(find_spec, ("jax_plugins", "libtpu")))


def _add_xla_flags(flags: str) -> None:
    """XLA ends the process at a flag that it does not know, so another process tries them first."""
    trial = [sys.executable, "-Pc", "from jaxlib import xla_client; xla_client.CompileOptions()"]
    environment = os.environ | {"XLA_FLAGS": flags}
    if not subprocess.run(trial, env=environment, capture_output=True).returncode:
        os.environ["XLA_FLAGS"] = f"{flags} {os.environ.get('XLA_FLAGS', '')}"


def computes_bfloat16(device: jax.Device) -> bool:
    """TPUs do, and NVIDIA GPUs from Ampere on."""
    capability = str(getattr(device, "compute_capability", "0")).partition(".")[0]
    return device.platform == "tpu" or (capability.isdigit() and int(capability) >= 8)


def default_precision(devices: Sequence[jax.Device]) -> str:
    """bfloat16 on devices that compute in it, and else float32.

    >>> jaxconv.default_precision(jax.devices("cpu"))
    'float32'
    """
    return "bfloat16" if computes_bfloat16(devices[0]) else "float32"


def step_precision(asked: str | None, devices: Sequence[jax.Device]) -> str:
    """The CPU's kernels compute in float32, so rounding between them would only cost time."""
    is_imitated = asked == "bfloat16" and devices[0].platform == "cpu"
    return asked if asked and not is_imitated else default_precision(devices)


def scoring_precision(trained_in: str, devices: Sequence[jax.Device]) -> str:
    """That of training, unless these devices would only imitate it, and slowly."""
    return trained_in if computes_bfloat16(devices[0]) else "float32"


def free_memory(devices: Sequence[jax.Device]) -> int:
    """On the fullest of these accelerators, of JAX's share. A tenth is left for fragmentation."""
    reports = [device.memory_stats() or {} for device in devices]
    return min(int(0.9 * x.get("bytes_limit", 0) - x.get("bytes_in_use", 0)) for x in reports)


def is_out_of_memory(error: Exception) -> bool:
    signs = "out of memory", "resource_exhausted: failed to allocate"
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
