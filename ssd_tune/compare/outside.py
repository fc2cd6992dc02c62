"""An OpenAI-compatible server as one more contender, given the same work as our engines."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from http import HTTPStatus
from itertools import repeat
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.errors import InputError
from ssd_runtime.structured_outputs import StructuredOutputsParams
from ssd_tune.api_key import read_api_key
from ssd_tune.compare.rounds import PromptBatch
from ssd_tune.measure import Load, RequestTiming, Sample
from ssd_tune.measure.openai_client import RemoteMeasurement, RemotePrompt, RemoteServer
from ssd_tune.measure.openai_connection import LOOPBACK, HttpFailure, api_base
from ssd_tune.measure.sample import fullest_windows
from ssd_tune.workloads import Prompt

log = logging.getLogger(__name__)
# Left out, these would take the model's own defaults on vLLM and llama.cpp.
_PLAIN_SAMPLING = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}
_REFUSED = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)
_RETRIES, _LONGEST_WAIT = 5, 60
_UNLIKE_LENGTHS = 0.1


def key_for(url: str, file: Path | None = None) -> str | None:
    """Returns the API key in `file` or the environment. Warns if the latter would leave this machine."""
    key, address = read_api_key(file, "OPENAI_API_KEY"), urlsplit(api_base(url))
    if key and file is None and address.hostname not in LOOPBACK:
        how = "" if address.scheme == "https" else ", unencrypted"
        log.warning(
            "The key in OPENAI_API_KEY is sent to %s%s. If it is another service's, unset the variable.",
            address.hostname,
            how,
        )
    return key


class OutsideRunner:
    def __init__(self, server: RemoteServer, tokenizer: Tokenizer | None, chat: bool) -> None:
        """Asks for a token at once, to check the URL, key and model and to learn which fields it takes."""
        self.server, self._tokenizer, self._repeats = server, tokenizer, 0
        self._takes_ids = self._resent_unseen = self._ended_early = self._held_calls = False
        self._sent: set[tuple[int, ...]] = set()
        self._read_tokens = self._prompt_tokens = 0  # the server's count and ours, of the same prompts
        probe = self._as_sent(Prompt((("user", "Hello"),), chat))
        wanted = _PLAIN_SAMPLING | {"ignore_eos": True}
        try:
            self._measure([probe], max_tokens=1)
        except HttpFailure as error:
            raise InputError(str(error), "against") from None
        self._refused = [
            name for name, value in wanted.items() if not self._accepts(probe, fields={name: value})
        ]

    def runnable(self, batch: PromptBatch) -> PromptBatch:
        """Returns the batch as both sides can run it: if the server must stop at an end token, so do we."""
        if not self._takes_ids and any(map(self._is_shortened, batch.prompts, batch.load.prompts)):
            self._require_ids(batch.load.prompts[0][-1:])
        # Servers differ in what they write after a grammar's end.
        self._ended_early |= (is_constrained := batch.load.ignore_eos and any(batch.load.grammars))
        if "ignore_eos" in self._refused or is_constrained:
            return replace(batch, load=replace(batch.load, ignore_eos=False))
        return batch

    def run(self, batch: PromptBatch) -> Sample:
        load = batch.load
        sent, grammars = list(map(self._as_sent, batch.prompts, load.prompts)), load.grammars or repeat(None)
        options = map(self._options, batch.prompts, sent, grammars)
        measurement = self._measure(
            sent,
            own_fields=[{**own, **self._decoding(load, index)} for index, own in enumerate(options)],
            max_tokens=load.max_tokens,
            temperature=load.temperature,
            seed=load.seed,
            concurrency=load.concurrency,
            fields=self._shared_fields(load),
        )
        for reply, prompt, ids in zip(measurement.replies, batch.prompts, load.prompts, strict=True):
            self._held_calls |= prompt.has_tools and reply.tokens > 1 and not reply.decode_tokens
            if reply.prompt_tokens:
                self._read_tokens += reply.prompt_tokens
                self._prompt_tokens += len(ids)
            self._resent_unseen |= reply.cached_tokens is None and tuple(ids) in self._sent
            self._sent.add(tuple(ids))
        return as_sample(measurement, load.concurrency)

    def serve(self, load: Load) -> Sample | None:
        """Sends traffic as token ids, so that it shares our prefixes. None if the server takes no ids."""
        if not all(self._accepts(list(prefix)) for prefix in load.cached or [load.prompts[0][:1]]):
            return None
        own = [
            {**_as_field(grammar), **self._decoding(load, index), "seed": load.seeds[index]}
            for index, grammar in enumerate(load.grammars or [None] * len(load.prompts))
        ]
        measurement = self.server.measure(  # a second attempt would find its prompts cached
            load.prompts,
            max_tokens=load.max_tokens,
            concurrency=load.concurrency,
            fields=self._shared_fields(load),
            own_fields=own,
            times=load.times,
        )
        return replace(as_sample(measurement, load.concurrency), open_loop=bool(load.times))

    def notes(self, theirs: Sequence[Sample], ours: Sequence[Sample]) -> list[str]:
        """Returns what may have made the server's work unlike ours."""
        notes = []
        if defaults := [name for name in self._refused if name in _PLAIN_SAMPLING]:
            notes.append(f"The server refuses {', '.join(defaults)}, so any defaults of its own applied.")
        if "ignore_eos" in self._refused and ours[0].concurrency > 1:
            notes.append("The server refuses ignore_eos, so every contender stopped at the end token.")
        elif self._ended_early and ours[0].concurrency > 1:
            notes.append("In batches with a grammar, every contender stopped at the end token.")
        if self._held_calls:
            notes.append(
                "The server sent some tool calls in one piece. They give no decode speed, and its TTFT "
                "includes writing them."
            )
        written, expected = (sum(r.tokens for each in side for r in each.requests) for side in (theirs, ours))
        if abs(written - expected) > _UNLIKE_LENGTHS * expected:
            notes.append(
                f"At batch {ours[0].concurrency} the server wrote {written:,} tokens and the tuned config "
                f"{expected:,}, so their work differed."
            )
        if abs(self._read_tokens - self._prompt_tokens) > _UNLIKE_LENGTHS * self._prompt_tokens:
            notes.append(
                f"The server read {self._read_tokens:,} prompt tokens where we read {self._prompt_tokens:,}: "
                "it cuts prompts, or has another template or tokenizer."
            )
        if self._repeats:
            notes.append(f"Attempts that were repeated because the server was busy: {self._repeats}.")
        return notes

    def cache_notes(self, theirs: Sequence[Sample]) -> list[str]:
        """Returns what may have made the server's TTFT unlike ours, in runs from an empty prefix cache."""
        notes = []
        if cached := [request for each in theirs for request in each.requests if request.cached]:
            notes.append(
                f"At batch {theirs[0].concurrency} the server's prefix cache held part of {len(cached)} of "
                f"{sum(len(each.requests) for each in theirs)} prompts, which shortens its TTFT. Turn that "
                "cache off to compare them."
            )
        if self._resent_unseen:
            notes.append(
                "Some prompts were sent twice, and the server does not report cached tokens. If it has a "
                "prefix cache, its TTFT is too low: ours is taken with none."
            )
        return notes

    def _as_sent(self, prompt: Prompt, ids: Sequence[int] = ()) -> RemotePrompt:
        """Returns messages where our engine applies the template, ids if it shortened them, or else text."""
        if self._is_shortened(prompt, ids):
            return list(ids)
        return prompt.messages if prompt.is_templated(self._tokenizer) else prompt.text

    def _options(
        self, prompt: Prompt, sent: RemotePrompt, grammar: StructuredOutputsParams | None
    ) -> Mapping[str, Any]:
        """Returns a chat's own tools and format. A completion gets the grammar that our engine runs."""
        if self._tokenizer and isinstance(sent[0], Mapping):
            return prompt.options
        return _as_field(grammar)

    def _shared_fields(self, load: Load) -> Mapping[str, Any]:
        return self._without_refused(_PLAIN_SAMPLING | ({"ignore_eos": True} if load.ignore_eos else {}))

    def _decoding(self, load: Load, index: int) -> Mapping[str, Any]:
        own = self._without_refused(load.sampling[index] if load.sampling else {})
        return {**own, "max_tokens": load.length(index)}

    def _without_refused(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if name not in self._refused}

    def _is_shortened(self, prompt: Prompt, ids: Sequence[int]) -> bool:
        return bool(self._tokenizer and ids and list(ids) != prompt.token_ids(self._tokenizer))

    def _require_ids(self, probe: Sequence[int]) -> None:
        try:
            self._measure([list(probe)], max_tokens=1)
        except HttpFailure as error:
            raise InputError(
                "Shortened prompts are sent as token ids, and the server takes none. Leave out the prompts "
                f"that do not fit the model's context. {error}",
                "against",
            ) from None
        self._takes_ids = True

    def _accepts(self, prompt: RemotePrompt, **settings: Any) -> bool:
        """Asks for one token, and tells whether the server took the request."""
        try:
            self._measure([prompt], max_tokens=1, **settings)
        except HttpFailure as error:
            if error.status not in _REFUSED:
                raise
            return False
        return True

    def _measure(self, prompts: Sequence[RemotePrompt], **settings: Any) -> RemoteMeasurement:
        """Measures the prompts, and all of them again if the server is busy, so that no wait is timed."""
        for attempt in range(_RETRIES):
            try:
                return self.server.measure(prompts, **settings)
            except HttpFailure as error:
                if error.status not in _BUSY:
                    raise
                self._repeats += 1
                time.sleep(min(2**attempt if error.retry_after is None else error.retry_after, _LONGEST_WAIT))
        return self.server.measure(prompts, **settings)


def _as_field(grammar: StructuredOutputsParams | None) -> Mapping[str, Any]:
    given = {name: value for name, value in asdict(grammar).items() if value is not None} if grammar else {}
    return {"structured_outputs": given} if given else {}


def as_sample(measurement: RemoteMeasurement, concurrency: int) -> Sample:
    """Converts a server's replies to a `Sample` of the time at full batch, taking streams to be even."""
    streamed = [reply for reply in measurement.replies if reply.decode_seconds > 0]
    windows = fullest_windows([(reply.first_token_time, reply.last_token_time) for reply in streamed])
    tokens = sum(
        reply.decode_tokens / reply.decode_seconds * (end - start)
        for reply in streamed
        for start, end in windows
        if reply.first_token_time <= start and end <= reply.last_token_time
    )
    whole = round(tokens)
    seconds = sum(end - start for start, end in windows) * whole / tokens if whole else 0.0
    requests = tuple(
        RequestTiming(
            reply.tokens, reply.time_to_first_token, reply.decode_seconds, bool(reply.cached_tokens)
        )
        for reply in measurement.replies
    )
    return Sample(concurrency, requests, measurement.seconds, whole, seconds)
