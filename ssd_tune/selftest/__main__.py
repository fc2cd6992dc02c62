"""`python -m ssd_tune.selftest [device=cuda:0] [stages=A,B] [out=FILE] [json=true]`, without pydantic."""

import json
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from ssd_runtime.errors import InputError
from ssd_tune.selftest.command import run_and_record
from ssd_tune.selftest.result import summary
from ssd_tune.selftest.stages import STAGES

_USAGE = f"Settings: [device=cuda:0] [stages={','.join(STAGES)}] [out=FILE] [json=true]"


def main(words: Sequence[str]) -> int:
    if {"-h", "--help"} & set(words):
        print(_USAGE)
        return 0
    settings = {"device": "cuda:0", "stages": "", "out": "", "json": "false"}
    try:
        for word in words:
            name, given, value = word.partition("=")
            if not given or name not in settings or (name == "json" and value not in ("true", "false")):
                raise InputError(f"Cannot use {word!r}. {_USAGE}")
            settings[name] = value
        text = sys.stderr if settings["json"] == "true" else sys.stdout
        stages = [settings["stages"].strip("[]")]
        out = Path(settings["out"]).expanduser() if settings["out"] else None
        show, note = partial(print, file=text, flush=True), partial(print, file=sys.stderr)
        results = run_and_record(settings["device"], stages, out, show, note)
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
