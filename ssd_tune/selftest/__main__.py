"""`python -m ssd_tune.selftest [device=cuda:0] [stages=A,B] [json=true]`, which needs no Hydra or Optuna."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict

from ssd_runtime.errors import InputError
from ssd_tune.selftest.result import summary
from ssd_tune.selftest.runner import run_selftest
from ssd_tune.selftest.stages import STAGES

_USAGE = f"Usage: python -m ssd_tune.selftest [device=cuda:0] [stages={','.join(STAGES)}] [json=true]"


def main(words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        print(_USAGE)
        return 0
    settings = {"device": "cuda:0", "stages": "", "json": "false"}
    try:
        for word in words:
            name, given, value = word.partition("=")
            if not given or name not in settings or (name == "json" and value not in ("true", "false")):
                raise InputError(f"Cannot use {word!r}. {_USAGE}")
            settings[name] = value
        text = sys.stderr if settings["json"] == "true" else sys.stdout
        results = run_selftest(
            settings["device"],
            stages=[stage for stage in settings["stages"].strip("[]").split(",") if stage],
            on_result=lambda result: print(result, file=text, flush=True),
        )
    except InputError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    passed = all(result.passed for result in results)
    print(summary(results), file=text)
    if settings["json"] == "true":
        print(json.dumps({"passed": passed, "results": [asdict(result) for result in results]}, indent=2))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
