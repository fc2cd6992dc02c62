"""A frozen file's evidence: absent is None, and damaged is an error."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from ssd_runtime import InputError
from ssd_runtime.frozen import read_frozen, write_frozen
from ssd_tune.results.evidence import Evidence

TUNED = Path(__file__).parents[1] / "fixtures" / "released-1" / "tuned.json"


@pytest.mark.parametrize("document", [None, {}, {"note": "frozen by a script"}])
def test_absent_evidence_is_none(document):
    assert Evidence.from_json(document) is None


@pytest.mark.parametrize(
    ("damage", "place"),
    [
        (lambda evidence: evidence.pop("verdict"), "evidence.verdict"),
        (lambda evidence: evidence.update(trials="many"), "evidence.trials"),
        (lambda evidence: evidence["contenders"][1].pop("results"), "evidence.contenders.1.results"),
        (
            lambda evidence: evidence["contenders"][0]["placement"].update(ranks=0),
            "evidence.contenders.0.placement",
        ),
    ],
)
def test_damaged_evidence_is_bad_input_that_names_the_place(damage, place, cli, tmp_path):
    evidence = json.loads(TUNED.read_text())["evidence"]
    damage(evidence)
    with pytest.raises(InputError, match=f"evidence is damaged. {place}"):
        Evidence.from_json(evidence)
    write_frozen(replace(read_frozen(TUNED), evidence=evidence), tmp_path / "tuned.json")
    result = cli("diff", str(TUNED), str(tmp_path / "tuned.json"))
    assert result.status == 2 and place in result.err
