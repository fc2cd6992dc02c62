"""Every reader of a user's file decodes text, and parses JSON, in the same way."""

import math

import pytest

from ssd_runtime import InputError
from ssd_runtime.checkpoint.json_files import read_object
from ssd_runtime.files.strict_json import StrictDecoder
from ssd_runtime.files.text import decode_text
from ssd_runtime.frozen import read_frozen
from ssd_tune.api_key import read_api_key
from ssd_tune.results.versioned import read_versioned
from ssd_tune.settings.yaml_files import read_yaml
from ssd_tune.workloads import load_workload

READERS = {
    "frozen": read_frozen,
    "checkpoint": read_object,
    "record": lambda path: read_versioned(path, dict, 1, "record", "Search again."),
    "preset": read_yaml,
    "workload": lambda path: load_workload(path=path),
    "key": lambda path: read_api_key(path, "UNUSED"),
}


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"]
)
def test_encodings(encoding):
    assert decode_text("a: é 天 😀\n".encode(encoding), "a.txt") == "a: é 天 😀\n"


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize(
    "content", ['{\n"a": "café"}'.encode("cp1252"), '{\n"a": 1}'.encode("utf-16")[:-1]], ids=["cp1252", "cut"]
)
def test_undecodable_bytes_get_one_message_with_the_file_and_line(tmp_path, reader, content):
    path = tmp_path / "a.json"
    path.write_bytes(content)
    with pytest.raises(InputError) as refusal:
        READERS[reader](path)
    assert f"{path}, line 2: this cannot be read as text" in str(refusal.value)
    assert str(refusal.value).endswith("Save it as UTF-8.")


@pytest.mark.parametrize("text", ["天气怎么样?\n你好\n", "Почему небо голубое?\nПривет\n"])
def test_utf_16_that_starts_outside_latin_needs_its_bom(tmp_path, text):
    path = tmp_path / "a.txt"
    path.write_bytes(text.encode("utf-16"))
    assert {prompt.text for prompt in load_workload(path=path).prompts} == set(text.splitlines())
    path.write_bytes(text.encode("utf-16-le"))
    with pytest.raises(InputError, match="UTF-16 with a BOM"):
        load_workload(path=path)


def test_the_depth_limit_allows_its_own_value():
    assert StrictDecoder(2).parse('[{"a": 1}]', "a.json", "Mend it.") == [{"a": 1}]
    with pytest.raises(InputError, match=r"a\.json is nested too deeply: more than 2 levels\. Mend it\."):
        StrictDecoder(2).parse('[{"a": []}]', "a.json", "Mend it.")


def test_what_other_programs_write_is_still_read(tmp_path):
    (tmp_path / "config.json").write_text('{"limit": Infinity, "a": 1, "a": 1.0}')
    assert read_object(tmp_path / "config.json") == {"limit": math.inf, "a": 1}
    (tmp_path / "a.jsonl").write_text('{"prompt": "a", "n": NaN}\n{"prompt": "b", "n": ' + "9" * 5000 + "}")
    assert load_workload(path=tmp_path / "a.jsonl").rows == 2
