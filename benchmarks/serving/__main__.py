"""Measures the server and prints a Markdown table, a line at a time. Exits 1 if a target is missed."""

import argparse
import os
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.findings import Finding, print_findings
from benchmarks.prompts import add_prompts, read_workload
from benchmarks.serving.latency import http_against_library, repeated_prefix
from benchmarks.serving.server import running_server
from benchmarks.serving.soak import soak, write_small_config
from benchmarks.serving.start import first_token
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.frozen import open_config
from ssd_runtime.hardware.claims import FOLDER_VARIABLE
from ssd_runtime.spec import ModelSource
from ssd_tune.measure.openai_client import RemoteServer

_PARTS = ("start", "http", "prefix", "soak")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    add("config", type=Path, help="a tuned.json")
    add("--only", nargs="*", choices=_PARTS, default=_PARTS, help="the parts to run")
    add_prompts(parser)
    add("--small-model", help="the model for the soak (default: the config's draft)")
    add("--requests", type=int, default=1000, help="in the soak")
    add("--clients", type=int, default=32, help="in the soak")
    add("--rounds", type=int, default=6, help="of HTTP against the library")
    add("--max-tokens", type=int, default=64, help="in each of those rounds")
    add("--prefix-tokens", type=int, default=1000)
    return parser.parse_args()


def _findings(arguments: argparse.Namespace, scratch: Path) -> Iterator[Finding]:
    config, parts = arguments.config, set(arguments.only)
    spec = open_config(config).spec
    workload = read_workload(arguments.prompts)
    if "start" in parts:
        yield from first_token(config)
    if parts & {"http", "prefix"}:
        tokenizer = Tokenizer.load(spec.target)
        prompts = [prompt.token_ids(tokenizer) for prompt in workload.prompts]
        with running_server(config) as server:
            remote = RemoteServer(server.url)
            if "http" in parts:
                # The two engines take turns. Seeing the server's claim on the cores, ours would run unpinned.
                os.environ[FOLDER_VARIABLE] = str(scratch / "cores")
                yield http_against_library(config, remote, prompts[: arguments.rounds], arguments.max_tokens)
            if "prefix" in parts:
                yield repeated_prefix(remote, prompts, arguments.prefix_tokens, rounds=2)
    if "soak" in parts:
        model = ModelSource(arguments.small_model) if arguments.small_model else spec.draft or spec.target
        small = scratch / "small.json"
        write_small_config(model, small)
        yield from soak(small, workload, arguments.requests, arguments.clients)


def main() -> int:
    return print_findings(partial(_findings, _parse()))


if __name__ == "__main__":
    sys.exit(main())
