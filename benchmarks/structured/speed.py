"""Times the tuned config and plain decoding under the same schemas, in turns. It needs a quiet machine."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ssd_runtime.speculation.grammar
from benchmarks.structured.tasks import USUAL
from benchmarks.tables import print_table
from ssd_runtime import Engine, Policy, Strategy, StructuredOutputsParams
from ssd_runtime.grammar.matcher import GrammarMatcher
from ssd_runtime.steps.constraints import ConstraintInputs
from ssd_runtime.steps.target_step import TargetStep
from ssd_tune.measure import Load, Sample, alternate, run_load, speedup, summarize

_LEAST_GAIN, _MOST_SHARE = 1.8, 0.03
_COLUMNS = "Schema in the prompt", "Strategy", "tok/s", "Over AR", "Tokens a round", "Grammar's share"
# All that a grammar adds to a round: fitting the proposal, the masks, sampling again, and moving on.
_GRAMMAR_WORK = (
    (ssd_runtime.speculation.grammar, "fitted"),
    (ConstraintInputs, "fill"),
    (TargetStep, "resample"),
    (GrammarMatcher, "commit"),
)


def _timed(function: Callable[..., Any], laps: list[float]) -> Callable[..., Any]:
    def timed(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        laps.append(time.perf_counter() - start)
        return result

    return timed


def run(arguments: argparse.Namespace) -> None:
    """Prints the table, and exits 1 if a target is missed."""
    laps: list[float] = []
    for owner, name in _GRAMMAR_WORK:
        setattr(owner, name, _timed(getattr(owner, name), laps))
    rows = []
    with Engine.from_config(arguments.config) as engine:
        policies = {"AR": Policy.always(Strategy("ar")), "tuned": engine.spec.policy}
        laps.clear()  # loading runs the masks once, to compile them
        run_load(engine, Load(engine.chat_prompts([{"role": "user", "content": USUAL[1][0]}]), 32))
        print(f"A request with no grammar made {len(laps)} calls of the grammar's code.\n")
        met = not laps
        for shown in (False, True):
            totals = dict.fromkeys(policies, 0.0)
            decode = partial(_decode, engine, arguments.tokens, shown, laps, totals)
            contenders = {name: partial(decode, name, policy) for name, policy in policies.items()}
            samples = alternate(contenders, len(USUAL))
            plain, tuned = ([each.requests[0].token_ids for each in own] for own in samples.values())
            gain = speedup(samples["tuned"], samples["AR"])
            for name, own in samples.items():
                speed, share = summarize(own), totals[name] / sum(e.requests[0].decode_seconds for e in own)
                met = met and plain == tuned and gain.value >= _LEAST_GAIN and share <= _MOST_SHARE
                ratio = "" if name == "AR" else gain.text(2, "×") if plain == tuned else "other tokens"
                figures = f"{speed.tokens_per_second.value:.1f}", ratio, f"{speed.tokens_per_round:.2f}"
                rows.append(("yes" if shown else "no", policies[name].at(1).label, *figures, f"{share:.2%}"))
    print_table(_COLUMNS, rows)
    sys.exit(0 if met else 1)


def _decode(
    engine: Engine, tokens: int, shown: bool, laps: list[float], totals: dict[str, float], name: str,
    policy: Policy, number: int,
) -> Sample:  # fmt: skip
    text, schema = USUAL[number]
    text += f"\nAnswer in JSON{f', to this schema: {json.dumps(schema)}' if shown else '.'}"
    prompts = engine.chat_prompts([{"role": "user", "content": text}])
    engine.reconfigure(policy)
    laps.clear()
    sample = run_load(engine, Load(prompts, tokens, grammars=[StructuredOutputsParams(json=schema)]))
    totals[name] += sum(laps)
    return sample
