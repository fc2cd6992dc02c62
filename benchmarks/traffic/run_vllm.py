"""Runs `vllm bench serve` on a log's own chat requests. This file runs in vLLM's environment.

It reads {"flags": [...], "runs": [{"flags": [...], "rows": [...], "file": ...}]} from its input.
"""

import json
import sys
from typing import Any

from vllm.benchmarks import serve
from vllm.benchmarks.datasets import SampleRequest
from vllm.utils.argparse_utils import FlexibleArgumentParser

_SET_BY_THE_CLIENT = ("model", "messages", "stream", "max_tokens", "max_completion_tokens")


def as_request(number: int, row: dict[str, Any]) -> SampleRequest:
    """Its own data sets have no field for a request's history, sampling or tools, though its requests do."""
    return SampleRequest(
        prompt="",
        prompt_len=0,
        expected_output_len=row.get("max_tokens") or row.get("max_completion_tokens") or 128,
        request_id=str(number),
        chat_messages=row["messages"],
        request_overrides={key: value for key, value in row.items() if key not in _SET_BY_THE_CLIENT},
    )


if __name__ == "__main__":
    job, parser = json.load(sys.stdin), FlexibleArgumentParser()
    serve.add_cli_args(parser)
    for run in job["runs"]:
        requests = [as_request(*each) for each in enumerate(run["rows"])]
        serve.get_samples = lambda *_, requests=requests: requests
        more = ["--num-prompts", str(len(requests)), "--result-filename", run["file"]]
        serve.main(parser.parse_args([*job["flags"], *run["flags"], *more]))
