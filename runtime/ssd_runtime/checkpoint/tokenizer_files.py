"""Reads a model's tokenizer. tokenizer.json needs no transformers, whose import costs seconds."""

from pathlib import Path
from typing import Any

import tokenizers

from ssd_runtime.checkpoint.chat_template import ChatTemplate
from ssd_runtime.checkpoint.files import ModelFiles
from ssd_runtime.checkpoint.json_files import REPAIR, read_exact_text, read_object
from ssd_runtime.errors import InputError


def vocabulary_file(files: ModelFiles) -> Path | None:
    found = (files.find(name) for name in ("tokenizer.json", "vocab.json", "tokenizer.model"))
    return next((path for path in found if path is not None), None)


def read_settings(files: ModelFiles) -> dict[str, Any]:
    """Reads tokenizer_config.json, merged over the special_tokens_map.json that older savers wrote."""
    paths = [files.folder / "special_tokens_map.json", files.find_optional("tokenizer_config.json")]
    documents = [read_object(path) for path in paths if path is not None and path.is_file()]
    return {key: value for document in documents for key, value in document.items() if value is not None}


def special_tokens(settings: dict[str, Any]) -> dict[str, str]:
    """Returns the texts of bos_token, eos_token and the like, saved as text or under `content`."""
    named = {key: value for key, value in settings.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def read_vocabulary(files: ModelFiles, path: Path, settings: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        if path.name == "tokenizer.json":
            core = tokenizers.Tokenizer.from_str(read_exact_text(path))
        else:
            core = _convert_older_format(files)
        # Tokens added in fine-tuning are sometimes recorded in the settings alone.
        added = settings.get("added_tokens_decoder", {})
        for _, token in sorted(added.items(), key=lambda item: int(item[0])):
            if core.token_to_id(token["content"]) is None:
                core.add_tokens([tokenizers.AddedToken(**token)])
    except InputError:
        raise
    except Exception as error:  # tokenizers raises plain Exception
        reason = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Cannot load the tokenizer from {path}: {reason}. {REPAIR}") from None
    core.no_truncation()
    core.no_padding()
    return core


def read_chat_template(files: ModelFiles, settings: dict[str, Any]) -> ChatTemplate | None:
    text = settings.get("chat_template")
    if isinstance(text, list):
        named = [entry for entry in text if isinstance(entry, dict) and entry.get("name") == "default"]
        text = named[0].get("template") if named else None
    path = files.folder / "chat_template.jinja"
    if path.is_file() or (text is None and files.find_optional(path.name)):
        text = read_exact_text(path)
    return ChatTemplate(files.name, text, special_tokens(settings)) if isinstance(text, str) else None


def _convert_older_format(files: ModelFiles) -> tokenizers.Tokenizer:
    from transformers import AutoTokenizer

    for name in ("merges.txt", "added_tokens.json"):
        files.find_optional(name)
    loaded: Any = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False, local_files_only=True)
    core: tokenizers.Tokenizer = loaded.backend_tokenizer
    return core
