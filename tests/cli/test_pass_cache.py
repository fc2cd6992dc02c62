"""The pass cache saves time, and never costs a search."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pytest

from ssd_runtime.spec import ModelSource
from ssd_tune.cache import PassCache, digest_of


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


def test_the_folder_is_the_one_given_or_lies_in_the_cache_dir(tmp_path, pass_cache_folder):
    assert PassCache(tmp_path).folder == PassCache(cache_dir=str(tmp_path)).folder == tmp_path / "passes"
    assert PassCache(None).folder == PassCache().folder == pass_cache_folder


def test_an_entry_comes_back_as_the_type_asked_for_or_is_a_miss():
    value = {4: (ModelSource("a", int8=True), float("inf"))}
    PassCache().put("tiles", "key", value)
    assert PassCache().get("tiles", "key", dict[int, tuple[ModelSource, float]]) == value
    assert PassCache().get("tiles", "key", list[int]) is None


@dataclass
class Pair:
    b: tuple[int, float, bool]
    a: str


@pytest.mark.parametrize(
    ("key", "digest"),
    [
        ("key", "c0c1baf2fa65372c83bc5781a31d3ee0bceb37e7917317f33a92825fe5367189"),
        (None, "74234e98afe7498fb5daf1f36ac2d78acc339464f950703b8c019892f982b90b"),
        ({"b": (1, 2.0, True), "a": "é"}, "393701540623a7c8077497582acd77eb47438de84748dfefc21e215ab5f8d368"),
        (Pair((1, 2.0, True), "é"), "393701540623a7c8077497582acd77eb47438de84748dfefc21e215ab5f8d368"),
        ({2: 1e-7, 10: float("inf")}, "6883599043f815075447b631a48f52c75d087b66719edeee4943ef1b88a09970"),
        (Path("/a b/c"), "0b2dfc8c0bc2591979877d513ff6dcd95a9e235d8a524f5e8278f4a004755322"),
    ],
)
def test_digests_are_those_of_the_first_release(key, digest):
    """A study is named by a digest, so another digest would start an old study again."""
    assert digest_of(key) == digest
