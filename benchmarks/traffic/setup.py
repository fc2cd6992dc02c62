"""What the parts share: the log, a search of it, and `vllm bench serve` against the result."""

import argparse
import json
import os
import subprocess
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import Any

from benchmarks.clients.environments import OFFLINE
from benchmarks.peers.installation import Installation, folder_of
from benchmarks.searches import searched
from benchmarks.serving.server import NAME, running_server
from ssd_runtime import EngineError, InputError
from ssd_runtime.files.atomic import write_atomically
from ssd_runtime.spec import ModelSource
from ssd_tune.cache import digest_of
from ssd_tune.results.search_record import SearchRecord
from ssd_tune.workloads.prefixes import common_prefixes

Row = dict[str, Any]
Run = tuple[Sequence[Row], Sequence[str]]
"""Requests, and the client's flags for their pace."""
_MAX_QUEUE = 1000


class Setup:
    def __init__(self, arguments: argparse.Namespace, scratch: Path) -> None:
        self.arguments, self.scratch, self._laps, self._files = arguments, scratch, count(), count()
        self.target = ModelSource(arguments.target)
        try:
            lines = arguments.requests.read_text().splitlines()
            self.rows: list[Row] = [json.loads(line) for line in lines if line.strip()]
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {arguments.requests} as JSON lines: {error}") from error
        if not self.rows or not all(isinstance(row, dict) and "messages" in row for row in self.rows):
            raise InputError(f"Each line of {arguments.requests} must be a chat request's body.")
        self._common = common_prefixes(tuple(map(ord, _first_message(row)["content"])) for row in self.rows)
        self._installation = Installation(arguments.folder)

    def search(self, settings: Mapping[str, object], rows: Sequence[Row] = ()) -> SearchRecord:
        """Returns a search of the log and `rows`. It runs only if the output folder holds none like it."""
        arguments, text = self.arguments, "\n".join(map(json.dumps, [*self.rows, *rows]))
        models = {"model.target": arguments.target, "model.draft": arguments.draft}
        given = {**models, "budget": arguments.budget, **settings}
        given |= dict(each.split("=", 1) for each in arguments.set)
        write_atomically(log := arguments.out / f"requests-{digest_of(text)[:12]}.jsonl", text)
        words = [f"{key}={value}" for key, value in given.items()]
        return searched([*words, f"workload.path={log}"], arguments.out)

    def new_lap(self, rows: Sequence[Row] = ()) -> list[Row]:
        """Returns the rows with a new number in the user's first message, so that they are not cached.

        As in the search's own laps, it is one digit, and follows any words that many requests begin with.
        """
        mark, marked = str(next(self._laps)), json.loads(json.dumps(rows or self.rows))
        for first in map(_first_message, marked):
            text = first["content"]
            at = text.rfind(" ", 0, self._common.get(tuple(map(ord, text)), 0)) + 1
            first["content"] = text[:at] + mark + text[at:]
        return list(marked)

    def laps(self, laps: int) -> list[Row]:
        return [row for _ in range(laps) for row in self.new_lap()]

    def serve(self, record: SearchRecord, runs: Sequence[Run], *settings: str) -> list[dict[str, Any]]:
        """Returns the client's results for each run, after one request that reads the system prompt."""
        python, runs = self._installation.vllm_python(), [(self.new_lap(self.rows[:1]), ()), *runs]
        files = [self.scratch / f"{next(self._files)}.json" for _ in runs]
        log, config = self.arguments.out / "client.log", Path(record.config_path or "")
        with (
            log.open("a") as output,
            running_server(config, f"max_queue={_MAX_QUEUE}", *settings, log=output) as server,
        ):
            flags = [
                *("--backend", "openai-chat", "--base-url", server.url.removesuffix("/v1")),
                *(
                    "--endpoint",
                    "/v1/chat/completions",
                    "--model",
                    NAME,
                    "--tokenizer",
                    folder_of(self.target),
                ),
                *("--dataset-name", "custom", "--disable-tqdm", "--save-result", "--save-detailed"),
                *("--metric-percentiles", f"{self.arguments.percentile:g}"),
            ]
            jobs = [
                {"rows": r, "flags": own, "file": str(f)} for (r, own), f in zip(runs, files, strict=True)
            ]
            ended = subprocess.run(
                [python, "-P", Path(__file__).with_name("run_vllm.py")],
                input=json.dumps({"flags": flags, "runs": jobs}),
                stdout=output,
                stderr=output,
                text=True,
                env=os.environ | OFFLINE,
                check=False,
            )
        results = [json.loads(file.read_text()) for file in files if file.exists()]
        if ended.returncode or [each["completed"] for each in results] != [len(rows) for rows, _ in runs]:
            raise EngineError(f"The client or some of its requests failed; see {log}.")
        return results[1:]


def _first_message(row: Row) -> Row:
    return next(each for each in row["messages"] if each["role"] == "user")
