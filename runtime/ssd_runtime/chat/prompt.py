"""Writes a chat for one model: its prompt, its grammar, and the parser of its reply."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ssd_runtime.chat import history
from ssd_runtime.chat.calls import CallReader, CallSplitter
from ssd_runtime.chat.detection import TemplateSupport, detect
from ssd_runtime.chat.formats import DESCRIBED
from ssd_runtime.chat.grammar import needs_grammar, reply_grammar
from ssd_runtime.chat.markers import SpecialMarkers
from ssd_runtime.chat.reasoning import ReasoningSplitter
from ssd_runtime.chat.reply import ReplyParser
from ssd_runtime.chat.request import Chat
from ssd_runtime.checkpoint.tokenizer import Tokenizer
from ssd_runtime.structured_outputs import StructuredOutputsParams

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    """For `Tokenizer.encode_rendered`."""
    structured_outputs: StructuredOutputsParams | None
    """For `SamplingParams`."""
    _chat: Chat = field(repr=False)
    _tokenizer: Tokenizer = field(repr=False)
    _markers: SpecialMarkers = field(repr=False)
    _reasoning: tuple[str, str] | None = field(repr=False)
    _reader: CallReader | None = field(repr=False)

    def parser(self) -> ReplyParser:
        """Returns a parser for one completion of this prompt."""
        reasoning = ReasoningSplitter(*self._reasoning, self._markers) if self._reasoning else None
        calls = CallSplitter(self._reader, self._chat.functions, self._markers) if self._reader else None
        return ReplyParser(self._tokenizer, self._markers, reasoning, calls, self._chat.one_call)


class ChatFormat:
    """How one model takes chats. Building it takes about a second; it may then be shared between threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        template = tokenizer.chat_template
        self._support = support = detect(template) if template else TemplateSupport()
        self._described = CallReader(DESCRIBED.region)
        source = " ".join(
            [*support.reasoning, self._described.source, (support.reader or self._described).source]
        )
        named = {token: name for token, name in tokenizer.special_tokens.items() if name in source}
        self._markers = SpecialMarkers(named)
        if support.problem:
            logger.warning("%s: %s. Tool calls: %s.", tokenizer.name, support.problem, self.tool_format)

    @property
    def tool_format(self) -> str:
        """The format of the model's calls: a family's name, "response_template" or "described"."""
        if self._support.reader is None:
            return "described"
        return self._support.calls.name if self._support.calls else "response_template"

    def prompt(self, chat: Chat, max_characters: int | None = None) -> ChatPrompt:
        support, enforced = self._support, needs_grammar(chat)
        # A response template only says how to read calls. A grammar needs a format that writes them too.
        native = support.reader is not None and (support.calls is not None or not enforced)
        text = self._render(chat, native, max_characters)
        reasoning = self._reasoning(text)
        form = chat.structured_outputs
        if enforced:
            form = reply_grammar(chat, support.calls or DESCRIBED, self._tokenizer)
        if asked := chat.structured_outputs and chat.structured_outputs.reasoning:
            reasoning = asked
        if form is not None:
            form = replace(form, reasoning=reasoning)
        reader = (support.reader if native else self._described) if chat.functions else None
        return ChatPrompt(text, form, chat, self._tokenizer, self._markers, reasoning, reader)

    def _render(self, chat: Chat, native: bool, max_characters: int | None) -> str:
        support, variables = self._support, dict(chat.template_kwargs)
        messages: Iterable[history.Message] = chat.messages
        if chat.functions and native:
            variables["tools"] = [{"type": "function", "function": each} for each in chat.functions.values()]
        elif chat.functions:
            messages = history.with_description(chat.messages, chat.functions.values(), support.keeps_system)
        calls = support.calls or DESCRIBED
        if support.needs_short_ids:
            messages = history.with_short_ids(messages)
        if calls.between is None:
            messages = history.one_call_a_turn(messages)
        # Without tools to describe, a template's own way with past calls is the one that the model knows.
        own_way = native or (not chat.functions and support.writes_calls)
        if not (own_way and support.writes_calls):
            messages = history.calls_as_text(messages, calls)
        if not (own_way and support.writes_results):
            messages = history.results_as_text(messages)
        return self._tokenizer.render_chat(list(messages), variables, max_characters)

    def _reasoning(self, prompt: str) -> tuple[str, str] | None:
        """Returns the markers of the reply's reasoning, without the first if the prompt has written it."""
        opening, closing = self._support.reasoning
        end = prompt.rstrip()
        if end.endswith(opening):
            return "", closing
        return (opening, closing) if self._support.opens_reasoning and not end.endswith(closing) else None
