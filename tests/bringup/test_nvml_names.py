"""No test here meets a real driver, so every use of NVML in the source is checked against the binding."""

import ast
import inspect
from pathlib import Path

import pynvml

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [path for folder in ("ssd_tune", "runtime", "kernels") for path in (ROOT / folder).rglob("*.py")]


def nvml_name(node):
    is_ours = isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "pynvml"
    return node.attr if is_ours else None


def mistakes(text):
    """Names that the binding lacks, calls that do not fit it, and uses that this cannot follow."""
    for node in ast.walk(ast.parse(text)):
        if (name := nvml_name(node)) and not hasattr(pynvml, name):
            yield f"{name} does not exist"
        if isinstance(node, ast.ImportFrom) and node.module == "pynvml":
            yield "write pynvml.NAME"
        if isinstance(node, ast.Call):
            asked = getattr(node.func, "id", None) == "ask"
            callee, *arguments = node.args if asked else (node.func, *node.args)
            if function := getattr(pynvml, nvml_name(callee) or "", None):
                try:
                    inspect.signature(function).bind(*arguments)
                except TypeError as error:
                    yield f"{callee.attr}: {error}"


def test_every_name_exists_and_every_call_fits():
    texts = {path: text for path in SOURCES if "pynvml" in (text := path.read_text())}
    assert {"inventory.py", "sensors.py", "probe.py"} <= {path.name for path in texts}
    assert [(path.name, mistake) for path, text in texts.items() for mistake in mistakes(text)] == []


def test_planted_mistakes_are_found():
    planted = "ask(pynvml.nvmlDeviceGetClockInfo, handle); pynvml.NVML_CLOCK_SMS; pynvml.nvmlDeviceGetUUID()"
    assert len(list(mistakes(planted))) == 3
