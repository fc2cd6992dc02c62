"""`ssd-tune race`: one prompt in AR, SD and SSD, side by side."""

from __future__ import annotations

import math
import secrets
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from ssd_runtime import InputError, SamplingParams
from ssd_runtime.errors import OutOfMemory
from ssd_runtime.files.atomic import write_atomically
from ssd_runtime.policy import MODES
from ssd_runtime.speculation.imposed import imposed_rates
from ssd_runtime.timeline import perfetto_json
from ssd_tune.cli.config_settings import ConfigSettings
from ssd_tune.cli.terminal import Terminal
from ssd_tune.workloads import Prompt, WorkloadSettings
from ssd_tune.workloads.reading import read_rows

if TYPE_CHECKING:
    from ssd_runtime.frozen import Opened
    from ssd_tune.compare.race import Run


@dataclass(frozen=True, kw_only=True)
class Settings(ConfigSettings):
    prompt: str = ""
    """The text to answer."""
    request: Path | None = None
    """In place of a prompt, a workload's file. Its first row is answered, with its tools and schema."""
    chat: bool = True
    """Apply the model's chat template, if it has one."""
    max_tokens: int = 128
    """The longest answer."""
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    seed: int | None = None
    """All modes use this seed, or else one random one."""
    timeline: Path | None = None
    """Write the last run's work, SSD's if it runs, to this file, for ui.perfetto.dev."""


def run(settings: Settings, terminal: Terminal) -> int:
    prompt = _prompt(settings)
    timeline = settings.timeline
    if timeline and (timeline.is_dir() or not timeline.parent.is_dir()):
        raise InputError(f"Cannot write {timeline}. Name a file in a folder that exists.", "timeline")
    seed = secrets.randbits(63) if settings.seed is None else settings.seed
    params = SamplingParams(max_tokens=settings.max_tokens, temperature=settings.temperature, seed=seed)

    from ssd_runtime.frozen import open_config

    selection = settings.selection()
    selection["allow"] += ("random_weights",)
    opened = open_config(settings.config, **selection)
    runs, acceptance = _run_modes(opened, settings, prompt, params, terminal), opened.spec.target.acceptance

    from ssd_tune.compare.race_view import columns, play_back

    if timeline:
        write_atomically(timeline, perfetto_json(runs[-1].spans))
        terminal.note(f"The {runs[-1].mode.upper()} timeline is in {timeline}. Open it in Perfetto.")
    if terminal.out.is_terminal and not terminal.json:
        play_back(runs, terminal.out)
    same = all(run.token_ids == runs[0].token_ids for run in runs) if acceptance is None else None
    differ = "The answers differ: the modes use other numerics, or sample by the rejection rule."
    terminal.show(columns(runs, math.inf, terminal.out))
    if acceptance is not None:
        terminal.show(f"{imposed_rates(acceptance)} The answers were not compared.")
    elif len(runs) > 1:
        terminal.show("The answers are the same." if same else differ)
    terminal.show("These speeds are of one prompt. `ssd-tune bench` gives them with intervals.")
    terminal.document({"same_tokens": same, "acceptance": acceptance, "laps": list(map(_document, runs))})
    return 0


def _prompt(settings: Settings) -> Prompt:
    if settings.request and settings.prompt:
        raise InputError("Give either prompt= or request=, not both.", "request")
    if settings.request:
        prompt = next(read_rows(settings.request, WorkloadSettings(chat=settings.chat))).request.prompt
        if isinstance(prompt, int):
            raise InputError(f"{settings.request} has lengths, and no text. Give a request.", "request")
        return prompt
    if not settings.prompt:
        raise InputError('The prompt is empty. Give one: prompt="Why is the sky blue?".', "prompt")
    return Prompt((("user", settings.prompt),), settings.chat)


def _run_modes(
    opened: Opened, settings: Settings, prompt: Prompt, params: SamplingParams, terminal: Terminal
) -> list[Run]:
    from ssd_runtime.engine import Engine
    from ssd_tune.compare.baselines import racing_spec
    from ssd_tune.compare.race import run_mode

    selection = settings.selection()
    runs: list[Run] = []
    with terminal.progress("Running each mode alone") as update:
        for done, mode in enumerate(MODES):
            update(f"Running {mode.upper()} alone", done / len(MODES))
            try:
                spec = racing_spec(opened, mode, selection["draft"], selection["allow"])
                engine = Engine(spec, options=settings.options())
            except (InputError, OutOfMemory) as error:
                if not runs:
                    raise
                terminal.note(f"{mode.upper()} does not run. {error}")
                continue
            with engine:
                ids, grammar = prompt.encode(engine.tokenizer)
                runs.append(run_mode(engine, mode, ids, replace(params, structured_outputs=grammar)))
    return runs


def _document(run: Run) -> dict[str, object]:
    end = run.snapshots[-1]
    about = {"mode": run.mode, "setting": run.setting, "placement": run.placement}
    return about | vars(end) | {"tokens_per_second": end.tokens_per_second}
