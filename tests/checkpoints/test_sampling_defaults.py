import json

import pytest

from ssd_runtime.checkpoint.locate import read_sampling_defaults
from ssd_runtime.errors import InputError
from ssd_runtime.spec import ModelSource


def defaults_of(folder, generation):
    (folder / "config.json").write_text("{}")
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return read_sampling_defaults(ModelSource(str(folder)))


@pytest.mark.parametrize("do_sample", [True, False, None])
def test_the_sampling_settings_that_the_file_sets_are_returned(tmp_path, do_sample):
    wanted = {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}
    found = defaults_of(tmp_path, wanted | {"top_k": 20.0, "min_p": None, "do_sample": do_sample, "x": 1})
    assert found == wanted
    assert type(found["top_k"]) is int


def test_a_model_without_the_file_or_without_weights_has_no_defaults(tmp_path):
    assert defaults_of(tmp_path, None) == {}
    assert read_sampling_defaults(ModelSource("absent/model", weights="random")) == {}


@pytest.mark.parametrize(("key", "value"), [("top_p", 1.5), ("temperature", "0.7"), ("top_k", 2.5)])
def test_an_unusable_default_is_refused_with_its_file(tmp_path, key, value):
    with pytest.raises(InputError, match=rf"generation_config\.json, {key} must be"):
        defaults_of(tmp_path, {key: value})
