"""What both nodes run in test_torchrun.py. Each has models of its own in its working directory."""

import json
import os
import signal
from pathlib import Path

from ssd_kernels.numerics import Numerics
from ssd_runtime import Engine, EngineError, InputError
from ssd_runtime.placement import Placement
from support.decoding import AR, SD, SSD, exactly, ids, under
from support.processes import listeners

Path("pid").write_text(str(os.getpid()))
params = [exactly(16), exactly(16, temperature=0.9, seed=3)]
settings = {"numerics": Numerics("cpu"), "rank_timeout": 4}
report = {}

placement = Placement(ranks=2, draft="cpu", draft_cores=1)
with Engine.from_models("target", "draft", placement=placement, **settings) as engine:
    other = int(Path("../node1/pid").read_text())
    report["workers"] = engine.rank_pids
    report["listening"] = sorted({address.ip for address in listeners(os.getpid(), other)})
    for strategy in (AR, SD, SSD):
        outputs = under(engine, strategy).generate(["Why?", "Because."], params)
        report[strategy.mode] = [ids(outputs), sum(output.stats.accepted for output in outputs)]

try:
    Engine.from_models("unequal", placement=Placement(ranks=2), **settings)
except InputError as error:
    report["unequal"] = str(error)

with Engine.from_models("target", placement=Placement(ranks=2), **settings) as engine:
    os.kill(other, signal.SIGTERM)  # as torchrun does to every rank, while rank 0 still drains
    report["draining"] = ids(engine.generate(["Why?", "Because."], params))
    os.kill(other, signal.SIGSTOP)
    try:
        engine.generate("Why?", exactly(4))
    except EngineError as error:
        report["stopped"] = str(error)
    finally:
        os.kill(other, signal.SIGCONT)

print(json.dumps(report))
