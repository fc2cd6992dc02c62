"""Detects the processor's name and features, for the cpu kernels and the hardware key. Imports no torch."""

import platform
import subprocess
from pathlib import Path


def read_system_file(path: Path) -> str:
    """Returns the text of a /proc or /sys file, or "" where this system lacks it."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def describe_processor(root: Path = Path("/")) -> tuple[str, set[str]]:
    """Returns the processor's name and its features, spelled as on Linux. `root` holds /proc."""
    return _describe_mac() if platform.system() == "Darwin" else _describe_linux(root)


def _describe_linux(root: Path) -> tuple[str, set[str]]:
    first = read_system_file(root / "proc/cpuinfo").split("\n\n")[0]
    pairs = (line.partition(":") for line in first.splitlines())
    fields = {key.strip(): " ".join(value.split()) for key, _, value in pairs}
    # Arm processors give part numbers in place of a name.
    part = (platform.machine(), fields.get("CPU implementer"), fields.get("CPU part"))
    name = fields.get("model name") or " ".join(filter(None, part))
    return name, set((fields.get("flags") or fields.get("Features", "")).split())


def _describe_mac() -> tuple[str, set[str]]:
    keys = ("brand_string", "features", "leaf7_features")
    command = ["/usr/sbin/sysctl", "-in", *(f"machdep.cpu.{key}" for key in keys)]
    try:
        text = subprocess.run(command, capture_output=True, text=True, timeout=10, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        text = ""
    name, _, flags = text.partition("\n")
    features = {"asimd"} if platform.machine() == "arm64" else set(flags.lower().split())
    return name or platform.machine(), features
