"""A short search on random weights, through the command line, on the tested device alone."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from ssd_tune.selftest.result import Part, StageResult, last_lines, pass_or_fail
from ssd_tune.selftest.scope import Scope

_NAME = "search on random weights"
_NEEDS = (
    "hydra",
    "optuna",
    "pydantic",
    "scipy",
    "matplotlib",
    "jinja2",
    "rich",
    "pynvml",
    "psutil",
    "platformdirs",
    "threadpoolctl",
)


def parts(scope: Scope) -> list[Part]:
    return [partial(_run, scope)]


def _run(scope: Scope) -> Iterator[StageResult]:
    if missing := [name for name in _NEEDS if find_spec(name) is None]:
        detail = f"needs {', '.join(missing)}: install ssd-tune with its dependencies"
        yield StageResult(_NAME, "skip", detail)
        return
    import yaml

    from ssd_runtime.frozen import read_frozen

    os.environ["CUDA_VISIBLE_DEVICES"] = _visible_name(scope)  # this process is the stage's own
    with tempfile.TemporaryDirectory(prefix="ssd-selftest-") as folder:
        preset, out = Path(folder, "model.yaml"), Path(folder, "out")
        preset.write_text(yaml.safe_dump(_preset(scope)))
        command = [sys.executable, "-P", "-m", "ssd_tune", "search", f"model={preset}", "space=quick"]
        command += [f"budget={scope.search_seconds}s", "workload.max_tokens=32"]
        command += ["model.weights=random", "model.acceptance=0.8"]
        command += [f"out={out}", f"cache_dir={Path(folder, 'cache')}"]
        search = subprocess.run(command, capture_output=True)
        if search.returncode:
            yield pass_or_fail(_NAME, False, f"status {search.returncode}: {last_lines(search.stderr)}")
            return
        spec = read_frozen(out / "tuned.json").spec
        detail = f"froze {'/'.join(spec.policy.modes)} on {spec.placement}, {spec.numerics.backend}"
        yield pass_or_fail(_NAME, spec.numerics.backend == scope.numerics.backend, detail)


def _visible_name(scope: Scope) -> str:
    if not scope.on_gpu:
        return ""
    index, visible = scope.device.partition(":")[2], os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[int(index)] if visible else index


def _preset(scope: Scope) -> dict[str, object]:
    target, draft = "selftest/target", "selftest/draft"
    config = json.loads(scope.small.config_json or "")
    dimensions = {target: config, draft: config | {"num_hidden_layers": 1}}
    return {"target": target, "draft": draft, "dimensions": dimensions}
