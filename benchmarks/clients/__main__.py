"""Runs other projects' clients, unchanged, against `ssd-tune serve` on loopback, and checks what they get.

The first run installs each client from PyPI in an environment of its own. Exits 1 if a check fails.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import platformdirs

from benchmarks.clients.drivers.protocol import Service
from benchmarks.clients.environments import CLIENTS, OFFLINE, python_for
from benchmarks.findings import Finding, print_findings
from benchmarks.peers.installation import Installation, folder_of
from benchmarks.prompts import smollm2
from benchmarks.serving.server import NAME, running_server
from ssd_kernels.numerics import Numerics
from ssd_runtime import InputError
from ssd_runtime.frozen import freeze, write_frozen
from ssd_runtime.hardware.defaults import default_spec
from ssd_runtime.policy import Policy, PolicyEntry, Strategy
from ssd_runtime.spec import ModelSource

_MAX_QUEUE = 1000  # `vllm bench serve` sends more requests at once than the default queue holds


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.clients", description=__doc__)
    add, folder = parser.add_argument, platformdirs.user_cache_path("ssd-tune") / "clients"
    add("--only", nargs="+", choices=CLIENTS, help="the clients to run")
    add("--log", type=Path, help="chat requests, one JSON body a line, to send through the OpenAI SDK")
    add("--model", default=smollm2("360M"), help="the target")
    add("--draft", default=smollm2("135M"))
    add("--folder", type=Path, default=folder, help="where the environments and the logs are kept")
    return parser.parse_args()


def _write_config(target: ModelSource, draft: ModelSource, path: Path) -> None:
    """Freezes a config that speculates at every batch size. It is fp32, as lm-eval's own model will be."""
    tree, chain = Strategy("sd", 3, proposer="both", tree_nodes=4), Strategy("sd", 2, proposer="lookup")
    policy = Policy((PolicyEntry(1, tree), PolicyEntry(3, chain)))
    spec = default_spec(target, draft, policy, numerics=Numerics("cpu", "fp32", "fp32"), max_context=2048)
    write_frozen(freeze(spec), path)


def _read_log(path: Path) -> list[dict[str, object]]:
    try:
        rows = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path} as JSON lines: {error}") from error
    if not rows or not all(isinstance(row, dict) and "messages" in row for row in rows):
        raise InputError(f"Each line of {path} must be a chat request's body, with `messages`.")
    return rows


def _drive(name: str, python: Path, service: Service, log: Path) -> Iterator[Finding]:
    """Runs a client's driver, which prints a line for each check. All else that it writes goes to the log."""
    client = CLIENTS[name]
    command = [str(python), "-m", f"benchmarks.clients.drivers.run_{name.replace('-', '_')}"]
    environment = os.environ | OFFLINE | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, env=environment, text=True
        ) as driver,
    ):
        assert driver.stdin and driver.stdout
        with driver.stdin:
            json.dump(asdict(service), driver.stdin)
        for what, seen, passed in map(json.loads, driver.stdout):
            yield Finding(f"{client.title}: {what}", seen, "works", passed)
    if driver.returncode:
        yield Finding(client.title, f"Exit status {driver.returncode}; see {log}", "works", met=False)


def _findings(arguments: argparse.Namespace, scratch: Path) -> Iterator[Finding]:
    rows = _read_log(arguments.log) if arguments.log else []
    names = arguments.only or [name for name in CLIENTS if rows or name != "log"]
    if "log" in names and not rows:
        raise InputError("`--only log` needs `--log FILE`.")
    installation, target = (
        Installation(arguments.folder.expanduser().absolute()),
        ModelSource(arguments.model),
    )
    _write_config(target, ModelSource(arguments.draft, int8=True), scratch / "config.json")
    pythons = {name: python_for(CLIENTS[name], installation) for name in names}
    installation.log("server").parent.mkdir(exist_ok=True)
    with (
        installation.log("server").open("w") as log,
        running_server(scratch / "config.json", f"max_queue={_MAX_QUEUE}", log=log) as server,
    ):
        service = Service(server.url, NAME, folder_of(target), str(scratch), rows)
        for name, python in pythons.items():
            yield from _drive(name, python, service, installation.log(name))
        metrics = server.metrics()
    accepted, drafted = (round(metrics[f"ssd_{name}_total"]) for name in ("accepted", "drafted"))
    yield Finding("Speculation meanwhile", f"{accepted:,} of {drafted:,} proposed tokens were accepted")


def main() -> int:
    return print_findings(partial(_findings, _parse()))


if __name__ == "__main__":
    sys.exit(main())
