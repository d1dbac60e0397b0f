"""Change one entry of a YAML document, and leave every other line as it is.

Loading and dumping would lay the whole file out anew, and would take a comment to belong to the
entry above it. So the parser only finds the entry, and the text around it is kept.
"""

import re
import textwrap
from collections.abc import Callable
from typing import Any, TypeGuard

import yaml
from yaml import CollectionNode, MappingNode, Node

from jobqueue.cli.arguments import Keys, with_value

#: What to put in place of an entry, given its key and its value. An empty mapping removes it.
Change = Callable[[str, Any], dict[str, Any]]


def lookup(content: Any, keys: Keys) -> Any:
    """The value at ``keys``, with ``-`` and ``_`` alike as they are to Dask, or KeyError."""
    for key in keys:
        if not isinstance(content, dict):
            raise KeyError(key)
        content = content[_spelling(key, content)]
    return content


def has(content: Any, keys: Keys) -> bool:
    try:
        lookup(content, keys)
    except KeyError:
        return False
    return True


def _spelling(key: str, names: Any) -> str:
    return next((n for n in names if str(n).replace("_", "-") == key.replace("_", "-")), key)


def put(text: str, keys: Keys, value: Any) -> str:
    return _edit(text, keys, lambda key, _: {key: value})


def delete(text: str, keys: Keys) -> str:
    text = _edit(text, keys, lambda key, _: {})
    # A section that is left empty reads as null, which would hide that section of other files.
    emptied = keys[1:] and not lookup(yaml.safe_load(text), keys[:-1])
    return delete(text, keys[:-1]) if emptied else text


def rename(text: str, keys: Keys, name: str) -> str:
    return _edit(text, keys, lambda _, value: {name: value})


def _edit(text: str, keys: Keys, change: Change) -> str:
    text += "\n" if text and not text.endswith("\n") else ""
    content = yaml.safe_load(text)  # as Dask reads it
    root = yaml.compose(text, yaml.SafeLoader)
    if _is_block(root, -1):
        return _edit_block(text, root, len(text), content, keys, change)
    start, end = (
        (root.start_mark.index, root.end_mark.index) if root and content is not None else (0, 0)
    )
    before, after = (text[:start], text[end:].lstrip("\n")) if end else (text, "")
    return before + _dump(_changed(content, keys, change), 0) + after


def _is_block(node: Node | None, key_index: int) -> TypeGuard[MappingNode]:
    """An alias gives its anchor's node, which lies before the key and is not the key's to edit."""
    is_mapping = isinstance(node, MappingNode) and not node.flow_style
    return bool(node and is_mapping and node.start_mark.index > key_index)


def _edit_block(
    text: str, block: MappingNode, limit: int, content: Any, keys: Keys, change: Change
) -> str:
    """``block`` is a mapping with one entry to a line, which ends by ``limit``."""
    indent = block.value[0][0].start_mark.column
    starts = [key.start_mark.index - indent for key, _ in block.value]
    limits = [*starts[1:], min(limit, block.end_mark.index)]
    name = _spelling(keys[0], content)
    # Of a key that is given twice, the last counts.
    index = {key.value: i for i, (key, _) in enumerate(block.value)}.get(name)
    if index is None:
        end = _end(text, starts[-1], limits[-1], block)
        inherited = {name: content[name]} if name in content else {}  # through a merge key
        return text[:end] + _dump(_changed(inherited, keys, change), indent) + text[end:]

    key, node = block.value[index]
    start, end = starts[index], _end(text, starts[index], limits[index], node)
    if keys[1:] and _is_block(node, key.start_mark.index):
        return _edit_block(text, node, end, content[name], keys[1:], change)
    entry = _changed({name: content[name]}, keys, change)
    if list(entry.values()) == [content[name]] and name not in entry:
        new_key = _dump(list(entry), 0).removeprefix("- ").rstrip()
        return text[: key.start_mark.index] + new_key + text[key.end_mark.index :]
    # A remark on the entry's first line stays with it.
    last = max(n.end_mark.index for n in (key, node) if n.end_mark.line <= key.end_mark.line)
    remark = re.match(r"[^#\n]*?([ \t]+#.*)", text[last:end])
    first, newline, rest = _dump(entry, indent).partition("\n")
    first += remark[1] if remark and entry else ""
    return text[:start] + first + newline + rest + text[end:]


def _end(text: str, start: int, limit: int, value: Node) -> int:
    """Where an entry ends: before the blank lines and comments that follow it."""
    while isinstance(value, CollectionNode) and value.value:
        value = value.value[-1][1] if isinstance(value, MappingNode) else value.value[-1]
    if getattr(value, "style", None) in ("|", ">") and value.start_mark.index > start:
        # In such text a line that starts with # is no comment, and "|+" keeps the blank ones.
        whole = text[: value.end_mark.index]
        return len(whole if value.value.endswith("\n\n") else whole.rstrip("\n") + "\n")
    lines = text[start:limit].split("\n")[:-1]
    while lines[-1].strip()[:1] in ("", "#"):
        lines.pop()
    return start + sum(len(line) + 1 for line in lines)


def _changed(content: Any, keys: Keys, change: Change) -> dict[str, Any]:
    content = content if isinstance(content, dict) else {}
    name = _spelling(keys[0], content)
    if keys[1:]:
        return dict(with_value(content, (name,), _changed(content.get(name), keys[1:], change)))
    others = {key: value for key, value in content.items() if key != name}
    return others | change(name, content.get(name))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # a new anchor could take the name of one in the file


def _dump(content: Any, indent: int) -> str:
    text = yaml.dump(content, Dumper=_Dumper, sort_keys=False, width=2**20) if content else ""
    return textwrap.indent(text, " " * indent)
