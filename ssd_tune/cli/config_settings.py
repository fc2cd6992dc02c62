"""The settings of every command that loads a frozen file."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from ssd_runtime.policy import Mode, ProposerName
from ssd_runtime.spec import Options
from ssd_tune.settings import Positional
from ssd_tune.settings.model import expand_home

if TYPE_CHECKING:
    from ssd_runtime.engine import Engine


@dataclass(frozen=True, kw_only=True)
class ConfigSettings:
    config: Annotated[Path, Positional()]
    """A tuned.json, or a folder of them from which this hardware's is chosen."""
    allow: tuple[str, ...] = ()
    """Checks of the file to waive, such as hardware or [hardware,models]."""
    model: str | None = None
    """Which model's file to take, if the folder holds several."""
    target: str | None = None
    """Where the target model is now, if it has moved."""
    draft: str | None = None
    """Where the draft model is now, if it has moved."""
    cache_dir: Path | None = None
    """The folder for compiled kernels. By default, the user's cache folder."""
    fast_paths: bool = True
    """false keeps a GPU to the plain paths, and skips the fast ones' checks."""

    def selection(self) -> dict[str, Any]:
        """Returns the keywords that `open_config` and `Engine.from_config` share."""
        target, draft = (expand_home(name) if name else name for name in (self.target, self.draft))
        allow = tuple(name.strip() for item in self.allow for name in item.split(","))
        return {"allow": allow, "model": self.model, "target": target, "draft": draft}

    def options(self) -> Options:
        return Options(cache_dir=str(self.cache_dir) if self.cache_dir else None, fast_paths=self.fast_paths)


@dataclass(frozen=True, kw_only=True)
class EngineSettings(ConfigSettings):
    mode: Mode | None = None
    """Decode in this mode, whatever was tuned. ar is the switch for an incident."""
    max_context: int | None = None
    """The longest prompt plus output, in tokens, if not the tuned one."""
    max_batch: int | None = None
    """The most requests that run at once, if not the tuned number."""
    prefill_chunk: int | None = None
    """The budget of tokens for a pass, if not the tuned one. With fewer, prompts pause streams less."""
    proposer: ProposerName | None = None
    """What proposes tokens, whatever was tuned. lookup copies from the text, and loads no draft."""
    min_confidence: float | None = None
    """The confidence below which drafting stops, whatever was tuned. 0 never stops."""
    tree_nodes: int | None = None
    """The most tokens in a drafted tree, whatever was tuned. 0 drafts a chain."""

    def open_engine(self, **options: Any) -> "Engine":
        """Starts an engine from the frozen file. `options` are further fields of `Options`."""
        from ssd_runtime.engine import Engine

        options |= {"mode": self.mode, "max_context": self.max_context, "cache_dir": self.cache_dir}
        names = ("max_batch", "prefill_chunk", "proposer", "min_confidence", "tree_nodes")
        options |= {name: getattr(self, name) for name in names}
        return Engine.from_config(self.config, **self.selection(), **options, fast_paths=self.fast_paths)
