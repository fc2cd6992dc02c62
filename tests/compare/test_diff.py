import json
from dataclasses import replace
from pathlib import Path

from ssd_runtime.policy import Policy, Strategy
from ssd_runtime.spec import Tiles

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1.json"
RELEASED = FIXTURE.parent / "released-1" / "tuned.json"


def test_it_lists_just_what_differs(cli, tuned, sd_spec):
    tiles = Tiles(draft={"linear/bf16/8x8": {4: {"rows": 2, "depth": 64}}})
    other = replace(sd_spec, policy=Policy.always(Strategy("sd", 5)), tiles=tiles)
    result = cli("diff", tuned(speed=10), tuned("b.json", 12.5, other), "json=true")
    assert {each["key"]: (each["first"], each["second"]) for each in result.json["differences"]} == {
        "policy.from_1.draft_length": (3, 5),
        "tiles.draft.linear/bf16/8x8.rows_4": (None, "depth=64 rows=2"),
        "tokens_per_second.winner.at_1": (10, 12.5),
    }


def test_it_shows_what_a_mode_reads_short_digests_and_what_a_speed_rests_on(cli, tuned, sd_spec):
    plain = replace(sd_spec, policy=Policy.always(Strategy("ar", 7, fan_out_budget=5)))
    result = cli("diff", tuned(spec=plain), RELEASED)
    rows = {key: rest for key, *rest in map(str.split, filter(str.strip, result.out.splitlines()))}
    assert rows["policy.from_1.draft_length"] == ["-", "8"] and "fan_out" not in result.out
    assert rows["workload.digest"][1] == "e56fd0b081b0…"
    speed = " ".join(rows["tokens_per_second.winner.at_1"])
    assert "188.0 (67.2–526.2; by the clock, shared with Best SD; 2 runs)" in speed


def test_a_file_saved_another_way_is_the_same(cli, tuned, tmp_path):
    (tmp_path / "copy.json").write_text(json.dumps(json.loads(tuned().read_text()), sort_keys=True), "utf-16")
    assert cli("diff", tmp_path, tmp_path / "copy.json").out == "The two configs are the same.\n"


def test_it_opens_edited_files_of_other_machines(cli, tmp_path):
    (tmp_path / "b.json").write_text(FIXTURE.read_text().replace('"llama3-70b"', r'"[red]\u001b"'))
    result = cli("diff", FIXTURE, tmp_path / "b.json")
    assert result.status == 0
    assert result.out.split()[-3:] == ["models.preset", "llama3-70b", r'"[red]\u001b"']
    assert "was changed after it was frozen, in: models" in result.err
