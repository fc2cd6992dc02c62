"""Composes the chosen presets with Hydra.

We read the files ourselves and hand them over through the config store: Hydra's own loader takes only
UTF-8, and would let a packaged file win over a user's.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra import compose, initialize
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ssd_runtime.errors import InputError
from ssd_tune.settings.conversion import convert
from ssd_tune.settings.presets import find_preset
from ssd_tune.settings.schema import Typed
from ssd_tune.settings.yaml_files import read_yaml

_NAMESPACE = "ssd_tune"
_AS_TYPED = "ssd_tune.as_typed"
_HYDRA_LOCK = threading.Lock()


def compose_presets(
    choices: Mapping[str, str], overrides: Mapping[str, Any], config_dir: Path | None
) -> tuple[dict[str, Any], dict[str, str]]:
    """Returns the values of each group's chosen preset, and for each dotted key its "FILE, line N".

    `overrides` serve only the files' interpolations; the caller applies them.
    """
    origins: dict[str, str] = {}
    nodes: list[dict[str, Any]] = []
    with _own_hydra():
        defaults = [
            {f"/{_NAMESPACE}/{group}@{group}": _store(group, name, config_dir, (), origins, nodes)}
            for group, name in choices.items()
        ]
        ConfigStore.instance().store("root", {"defaults": defaults}, group=_NAMESPACE, package="_global_")
        try:
            config = compose(f"{_NAMESPACE}/root")
            OmegaConf.set_struct(config, False)
            for key, value in overrides.items():
                if _is_literal(value):
                    with suppress(OmegaConfBaseException, ValueError):  # conversion names a wrong key
                        OmegaConf.update(config, key, str(value) if isinstance(value, str) else value)
            values: Any = OmegaConf.to_container(config, resolve=True, throw_on_missing=True)
        except (HydraException, OmegaConfBaseException, RecursionError) as error:
            key = getattr(error, "full_key", "")
            where = origins.get(key, " ".join(f"{group}={name}" for group, name in choices.items()))
            raise InputError(f"{where}: {_first_line(error)}. Correct the file or override it.") from None
    _drop_replaced_revisions(values.get("model", {}), nodes, overrides)
    return {group: values.get(group, {}) for group in choices}, origins


def _drop_replaced_revisions(
    model: dict[str, Any], nodes: list[dict[str, Any]], overrides: Mapping[str, Any]
) -> None:
    """Drops the pin of a preset's own model that a later preset or an override replaces. It is no mistake."""
    if isinstance(pins := model.get("revisions"), dict) and pins:
        final = model | {key.removeprefix("model."): value for key, value in overrides.items()}
        for name in set().union(*map(_model_names, nodes)) - _model_names(final):
            pins.pop(name, None)


def _model_names(node: Mapping[str, Any]) -> set[str]:
    with suppress(InputError):  # the caller's conversion reports it, with the file and line
        return {name for key in ("target", "draft") for name in convert(node.get(key), tuple[str, ...])}
    return set()


def _store(
    group: str,
    name: str,
    config_dir: Path | None,
    children: tuple[Path, ...],
    origins: dict[str, str],
    nodes: list[dict[str, Any]],
) -> str:
    """Puts a preset, and those that it extends, in Hydra's config store, and returns its name there."""
    path = find_preset(group, name, config_dir, children)
    file = read_yaml(path, as_typed=True)
    node = {key: value for key, value in file.content.items() if not (children and key == "name")}
    if "defaults" in node:
        parents = node["defaults"] if isinstance(node["defaults"], list) else [node["defaults"]]
        if not all(isinstance(parent, str) for parent in parents):
            line = file.lines["defaults"]
            raise InputError(f"{path}, line {line}: defaults must list the names of other {group} presets.")
        node["defaults"] = [
            parent
            if parent == "_self_"
            else _store(group, parent, config_dir, (*children, path), origins, nodes)
            for parent in dict.fromkeys([*parents, "_self_"])
        ]
    nodes.append(node)
    origins.update({f"{group}.{key}": f"{path}, line {line}" for key, line in file.lines.items()})
    store = ConfigStore.instance()
    stored_name = f"file{len(store.repo.get(_NAMESPACE, {}).get(group, ()))}"
    try:
        store.store(stored_name, _keeping_typed(node), group=f"{_NAMESPACE}/{group}")
    except OmegaConfBaseException as error:
        where = origins.get(f"{group}.{error.full_key}", str(path))
        raise InputError(f"{where}: {_first_line(error)}. For a literal ${{, write \\${{.") from None
    except RecursionError:
        raise InputError(f"{path} nests its interpolations too deeply. Simplify them.") from None
    return stored_name


def _keeping_typed(value: Any) -> Any:
    """Makes each `Typed` an interpolation that gives it back, since OmegaConf stores only plain text."""
    if isinstance(value, dict):
        return {str(key): _keeping_typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_keeping_typed(item) for item in value]
    return f"${{{_AS_TYPED}:'{value}'}}" if isinstance(value, Typed) else value


def _is_literal(value: object) -> bool:
    """Tells whether OmegaConf takes the value as it is, and not as an interpolation or a missing value."""
    return isinstance(value, str | int | float) and "${" not in str(value) and value != "???"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Initialises Hydra, and afterwards restores the global state of a caller that uses Hydra itself."""
    with _HYDRA_LOCK:
        OmegaConf.register_new_resolver(_AS_TYPED, lambda text: Typed(text), replace=True)
        theirs = GlobalHydra.instance().hydra
        GlobalHydra.instance().clear()
        try:
            with initialize(version_base="1.3", config_path=None, job_name=_NAMESPACE):
                yield
        finally:
            ConfigStore.instance().repo.pop(_NAMESPACE, None)
            GlobalHydra.instance().hydra = theirs
