"""The pass cache saves time, and never costs a search."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ssd_runtime.spec import ModelSource
from ssd_tune.cache import PassCache


def test_a_result_is_found_under_its_pass_and_key_only():
    PassCache().put("tiles", {"model": ModelSource("a"), "rows": (1, 2)}, {"best": (4, 8)})
    assert PassCache().get("tiles", {"rows": [1, 2], "model": ModelSource("a")}) == {"best": [4, 8]}
    assert PassCache().get("tiles", {"rows": [1, 2], "model": ModelSource("b")}) is None
    assert PassCache().get("trace", {"rows": [1, 2], "model": ModelSource("a")}) is None


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-5], lambda text: text.replace(": 7}", ": 8}"), lambda _: "[]"]
)
def test_a_damaged_entry_is_a_miss(pass_cache_folder, damage):
    PassCache().put("tiles", "key", 7)
    (file,) = pass_cache_folder.rglob("*.json")
    file.write_text(damage(file.read_text()))
    assert PassCache().get("tiles", "key") is None


def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = PassCache(tmp_path / "file")
    cache.put("tiles", "key", 7)
    assert cache.get("tiles", "key") is None
    assert "cache_dir=" in caplog.text


def test_writers_that_share_an_entry_always_read_a_whole_one(pass_cache_folder):
    def put_and_get(number):
        PassCache().put("tiles", "key", [number] * 5000)
        return PassCache().get("tiles", "key")

    with ThreadPoolExecutor(4) as pool:
        assert all(value == value[:1] * 5000 for value in pool.map(put_and_get, range(24)))
    assert len(list((pass_cache_folder / "tiles").iterdir())) == 1
