"""Builds each row's prompt from its field, its context and its system message, and notes what is left."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from ssd_tune.workloads import layouts
from ssd_tune.workloads.fields import Step, follow_names, follow_path, is_text_settings, path_of, unpacked
from ssd_tune.workloads.messages import is_plain, read_messages, role_of, system_text, with_system_joined
from ssd_tune.workloads.options import Holders, Options, read_options
from ssd_tune.workloads.other_text import holds_text, is_prose, text_paths
from ssd_tune.workloads.rows import FileRow, Message, RowError, is_empty, keys_named, listed, plain_name

_CONTEXT_KEYS = tuple(path.partition(".")[0] for path in layouts.CONTEXT_PATHS)
_OPTION_KEYS = tuple(key for key in layouts.OPTION_KEYS if key not in ("text", "extra_body"))


class Conversation(NamedTuple):
    messages: list[Message]
    options: Options
    paths: list[str]
    """The fields that were read. A row that is only a text or a list has none."""
    left_out: list[str]
    """Describes the row's text that may belong to the prompt, but is not in it."""
    holders: Holders


class ConversationReader:
    """Reads the rows of one file. Its first rows decide what a single row cannot show."""

    def __init__(self, field: str | None, first_rows: Iterable[FileRow], may_take_only_text: bool) -> None:
        self._field = field
        self._gives_way_to: dict[str, str] = {}  # by the path of a `text` that stands beside a `prompt`
        self._only_text: str | None = None
        texts: Counter[str] = Counter()
        unknown, prose, is_known = 0, 0, False
        for row in first_rows:
            with suppress(RowError):
                steps = self._steps(row.value)
                if isinstance(value := steps[-1].value if steps else row.value, dict):
                    unknown += 1
                    texts.update(paths := _candidates(steps, value))
                    prose += len(paths) == 1 and _reads_as_a_prompt(row.value, paths[0])
                elif steps:
                    is_known = True
                    self._note_rivals(steps)
        if may_take_only_text and not is_known and len(texts) == 1:
            ((path, count),) = texts.items()
            if 2 * count >= unknown and 2 * prose >= count:
                self._only_text = path
        self.finds_prompts = is_known or self._only_text is not None or not unknown

    def read(self, row: FileRow) -> Conversation:
        steps = self._steps(row.value)
        value = steps[-1].value if steps else unpacked(row.value, "")
        if isinstance(value, dict):
            steps = follow_names(value, steps)
            value = steps[-1].value if steps else value
        if isinstance(value, dict) and not (steps and is_empty(value)):
            raise _no_prompt(steps, value)
        path = path_of(steps)
        left_out: list[str] = []
        messages = read_messages(value, path, left_out)
        read = [path or row.list_key] if path or row.list_key else []
        if steps:
            self._check(steps, path)
            if isinstance(value, str):
                messages[0]["content"] = "\n\n".join((value, *self._contexts(steps, read)))
        holders = [(row.shared, ""), *((step.holder, path_of(steps[:n], "")) for n, step in enumerate(steps))]
        options, key = read_options(holders, read, left_out), steps[-1].key if steps else ""
        # A plain row is read as it always was, so that its digest stays.
        joins = plain_name(key) in layouts.SYSTEM_KEYS_BESIDE and (options or not is_plain(messages))
        if joins or messages[0]["role"] != "system":
            messages[:0] = _system_message(holders, key, read)
        messages = with_system_joined(messages) if joins else messages
        left_out += _unread(holders, read, messages)
        return Conversation(messages, options, read, left_out, holders)

    def _steps(self, row: Any) -> list[Step]:
        field = self._only_text or self._field
        steps = follow_path(row, field) if field and isinstance(row, dict) else []
        return follow_names(steps[-1].value if steps else row, steps)

    def _note_rivals(self, steps: list[Step]) -> None:
        holder, key, _ = steps[-1]
        if plain_name(key) in layouts.TASK_KEYS:
            for rival in keys_named(holder, layouts.LOOSE_KEYS):
                if plain_name(rival) not in _CONTEXT_KEYS:
                    self._gives_way_to[path_of(steps[:-1], rival)] = key

    def _check(self, steps: list[Step], path: str) -> None:
        """Refuses a row whose field has a prompt's name, but holds an answer or a system message."""
        holder, key, value = steps[-1]
        if path in self._gives_way_to:
            raise RowError(f"the row has no {self._gives_way_to[path]!r}. Give it a prompt, or remove it")
        is_content = isinstance(value, str) and plain_name(key) in layouts.CONTENT_KEYS
        role = "assistant" if holder.get("type") in layouts.ANSWER_TYPES else role_of(holder)
        if is_content and role not in (None, "user"):
            raise RowError(
                f"the row is one message, with the role {role!r}, and not a prompt. Put each conversation "
                'in one row, as {"messages": [...]}'
            )

    def _contexts(self, steps: list[Step], read: list[str]) -> list[str]:
        """Returns the texts that the task is about, and adds their paths to `read`."""
        holder, key, task = steps[-1]
        contexts = []
        for path in layouts.CONTEXT_PATHS if len(holder) > 1 and keys_named(holder, _CONTEXT_KEYS) else ():
            is_alpaca = (plain_name(key), path) == ("instruction", "input")
            if (self._field and not is_alpaca) or not keys_named(holder, (path.partition(".")[0],)):
                continue
            with suppress(RowError):
                found = follow_path(holder, path)
                text = found[-1].holder[found[-1].key]
                if isinstance(text, str) and text.strip() and (is_alpaca or text not in task):
                    contexts.append(text)
                    read.append(path_of(steps[:-1] + found))
        return contexts


def _system_message(holders: Holders, key: str, read: list[str]) -> list[Message]:
    """Returns the system message that is nearest to the prompt, if any, and adds its path to `read`."""
    names = (*layouts.SYSTEM_KEYS, *layouts.SYSTEM_KEYS_BESIDE.get(plain_name(key), ()))
    for holder, prefix in reversed(holders):
        for name in keys_named(holder, names):
            if prefix + name not in read and (text := system_text(holder[name])):
                read.append(prefix + name)
                return [{"role": "system", "content": text}]
    return []


def _unread(holders: Holders, read: list[str], messages: list[Message]) -> list[str]:
    """Returns the quoted paths of the text that stands beside the prompt, and is not in it."""
    return [
        listed([prefix + key])
        for holder, prefix in holders
        for key, value in holder.items()
        if plain_name(key) not in _OPTION_KEYS and not is_text_settings(holder, key)
        if prefix + key not in read and _is_lacking(key, value, prefix + key, read, messages)
    ]


def _is_lacking(key: str, value: Any, path: str, read: list[str], messages: list[Message]) -> bool:
    if any(each.startswith(path + ".") for each in read):
        return isinstance(value, list) and len(value) > 1  # one item of the list was read
    if isinstance(value, str):
        may_belong = plain_name(key) in _CONTEXT_KEYS or holds_text(key, value)
        return may_belong and not any(value.strip() in each["content"] for each in messages)
    return holds_text(key, value) or (plain_name(key) in _CONTEXT_KEYS and type(value) in (int, float))


def _candidates(steps: list[Step], holder: dict[str, Any]) -> list[str]:
    """Returns the paths of an object's text, other than a system message and options."""
    keys = (key for key in holder if plain_name(key) not in (*layouts.SYSTEM_KEYS, *_OPTION_KEYS))
    return [path_of(steps, path) for key in keys for path in text_paths(key, holder[key])]


def _reads_as_a_prompt(row: Any, path: str) -> bool:
    """Tells whether a row's only text is more than a name in a log that holds no prompts."""
    steps = follow_path(unpacked(row, ""), path)
    text = steps[-1].value
    return not isinstance(text, str) or is_prose(text) or all(len(step.holder) == 1 for step in steps)


def _no_prompt(steps: list[Step], holder: dict[str, Any]) -> RowError:
    if candidates := _candidates(steps, holder):
        return RowError(
            f"no field has a prompt's usual name. The row has text in {listed(candidates)}. "
            "Add workload.field=PATH, or correct the row"
        )
    keys = listed(path_of(steps, key) for key in holder)
    return RowError(f"the row holds no prompt; its keys are {keys}. Correct it, or add workload.field=PATH")
