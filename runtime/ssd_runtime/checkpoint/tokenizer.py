"""Text to token ids and back. A Tokenizer may be shared between threads; each TextStream has one user."""

import codecs
import filecmp
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers

from ssd_runtime.checkpoint import tokenizer_files
from ssd_runtime.checkpoint.chat_template import ChatTemplate
from ssd_runtime.checkpoint.files import model_files
from ssd_runtime.checkpoint.vocabulary import read_vocabulary
from ssd_runtime.errors import InputError
from ssd_runtime.spec import ModelSource

_LONG_TEXT = 20_000
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others as U+0100 onwards.
_VISIBLE = [byte for byte in range(33, 256) if not 127 <= byte <= 160 and byte != 173]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}


class TextStream:
    """Decodes one output token by token. The pieces add up to what the output adds to its prompt's text."""

    def __init__(self, tokenizer: "Tokenizer", at_start: bool) -> None:
        self.tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_start = at_start

    def push(self, token: int) -> str:
        """Adds a token, and returns the characters that it completes."""
        data = self.tokenizer.visible_bytes(token, self._at_start)
        if data is None:
            return ""
        self._at_start = False
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Ends the stream. Returns a replacement character if the output ended inside a character."""
        return self._utf8.decode(b"", final=True)


class Tokenizer:
    def __init__(
        self, name: str, core: tokenizers.Tokenizer, template: ChatTemplate | None, named: Mapping[str, str]
    ) -> None:
        """`named` has the texts of bos_token, eos_token and the like."""
        self.name, self.named_tokens = name, named
        self._core, self.chat_template = core, template
        self._added = core.get_added_tokens_decoder()
        self._byte_level = isinstance(core.decoder, tokenizers.decoders.ByteLevel)
        self._start = self.token_id(named["bos_token"]) if "bos_token" in named else None
        self.end_token = self.token_id(named["eos_token"]) if "eos_token" in named else None
        self.special_tokens: dict[int, str] = {
            token: added.content for token, added in self._added.items() if added.special
        }

    @classmethod
    def find(cls, source: ModelSource) -> "Tokenizer | None":
        """Loads the model's tokenizer. Returns None for random weights or a checkpoint without one."""
        if source.weights == "random":
            return None
        files = model_files(source)
        path = tokenizer_files.vocabulary_file(files)
        if path is None:
            return None
        settings = tokenizer_files.read_settings(files)
        core, named = read_vocabulary(files, path, settings)
        return cls(source.name, core, tokenizer_files.read_chat_template(files, settings, named), named)

    @classmethod
    def load(cls, source: ModelSource) -> "Tokenizer":
        tokenizer = cls.find(source)
        if tokenizer is None:
            raise InputError(
                f"The model {source.name} has no tokenizer. Use a checkpoint with a tokenizer.json, or give "
                "prompts as token ids."
            )
        return tokenizer

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    def with_end_token(self, others: Sequence[int]) -> Sequence[int]:
        """Adds the tokenizer's end token to the configs'. It is the only one that many fine-tunes change."""
        return others if self.end_token is None else [*others, self.end_token]

    def encode(self, text: str) -> list[int]:
        """Returns the text's ids, with the model's start token unless the text brings its own."""
        encoding = self._encode(text, "prompt", add_special_tokens=True)
        ids: list[int] = encoding.ids
        if ids[:2] == [self._start, self._start] and encoding.special_tokens_mask[0]:
            return ids[1:]  # the tokenizer added the first, and the text brought the second
        return ids

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], /, **template_kwargs: Any) -> list[int]:
        """Returns a conversation's ids. Only the chat template writes special tokens."""
        return self.encode_rendered(self.render_chat(messages, template_kwargs))

    def render_chat(
        self, messages: object, template_kwargs: Mapping[str, Any], max_characters: int | None = None
    ) -> str:
        """Returns a conversation's text, as the chat template writes it."""
        if self.chat_template is None:
            raise InputError(
                f"The model {self.name} has no chat template. Use its instruction-tuned version, or send a "
                "plain prompt.",
                "messages",
            )
        return self.chat_template.render(messages, template_kwargs, max_characters)

    def encode_rendered(self, text: str, field: str = "messages") -> list[int]:
        """Returns the ids of a text from `render_chat`, or of a part of an output: no token is added."""
        ids: list[int] = self._encode(text, field, add_special_tokens=False).ids
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Returns the text of these ids, without special tokens."""
        stream = self.stream()
        return "".join(map(stream.push, ids)) + stream.flush()

    def decode_with_special(self, ids: Sequence[int]) -> str:
        """Returns the text of these ids, with special tokens spelled out."""
        (text,) = self._core.decode_batch([ids], skip_special_tokens=False)  # other threads run meanwhile
        return str(text)

    def stream(self, prompt: Sequence[int] = ()) -> TextStream:
        """Starts decoding an output. It keeps its first space, unless the prompt has no text."""
        at_start = all(self.visible_bytes(token, True) is None for token in prompt)
        return TextStream(self, at_start)

    def token_bytes(self, token: int) -> bytes:
        """Returns a token's bytes inside a text: a special token's name, and none for vocabulary padding."""
        piece = self.token_piece(token)
        if piece is None:
            return b""
        if self._byte_level:
            if token in self._added or not all(letter in _BYTE_OF for letter in piece):
                return piece.encode()
            return bytes(_BYTE_OF[letter] for letter in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        once, twice = (self._core.decode([token] * count, skip_special_tokens=False) for count in (1, 2))
        return str(twice[len(once) :]).encode()

    def ordinary_tokens(self) -> dict[str, int]:
        """Returns the vocabulary without the added tokens, which a family's releases rename and extend."""
        vocabulary = self._core.get_vocab(with_added_tokens=False)
        return {piece: token for piece, token in vocabulary.items() if token not in self._added}

    def token_piece(self, token: int) -> str | None:
        """Returns a token as the vocabulary spells it."""
        piece: str | None = self._core.id_to_token(token)
        return piece

    def token_id(self, piece: str) -> int | None:
        token: int | None = self._core.token_to_id(piece)
        return token

    def visible_bytes(self, token: int, at_start: bool) -> bytes | None:
        """Returns the bytes that a token adds to a text, or None for special tokens and padding."""
        data = self.token_bytes(token)
        if not data or token in self.special_tokens:
            return None
        if at_start and not self._byte_level and data.startswith(b" "):
            return str(self._core.decode([token])).encode()  # such vocabularies drop a first space
        return data

    def _encode(self, text: str, field: str, *, add_special_tokens: bool) -> tokenizers.Encoding:
        if not isinstance(text, str):
            raise InputError(f"The {field} must be text, not {type(text).__name__}.", field)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"The {field} holds {text[error.start]!a}, which is no Unicode character. Send valid text.",
                field,
            ) from None
        if len(text) > _LONG_TEXT:  # the batch call lets other threads run meanwhile
            return self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0]
        return self._core.encode(text, add_special_tokens=add_special_tokens)


def check_pair(target: ModelSource, draft: ModelSource) -> None:
    """Refuses a draft whose token ids mean something else. The two may pad their vocabularies differently."""
    if "random" in (target.weights, draft.weights):
        return
    paths = [tokenizer_files.vocabulary_file(model_files(source)) for source in (target, draft)]
    if paths[0] is None or paths[1] is None or filecmp.cmp(paths[0], paths[1], shallow=False):
        return
    pair = Tokenizer.load(target), Tokenizer.load(draft)
    for one, other in (pair, pair[::-1]):
        differing = [(token, p) for p, token in one.ordinary_tokens().items() if other.token_id(p) != token]
        if differing:
            token, piece = min(differing)
            there = "absent" if other.token_id(piece) is None else f"token {other.token_id(piece)}"
            raise InputError(
                f"The target {target.name} and the draft {draft.name} have different tokenizers: {piece!r} "
                f"is token {token} in {one.name} and {there} in {other.name}. Choose a draft from the "
                "target's own family.",
                "draft",
            )
