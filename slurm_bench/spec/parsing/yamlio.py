"""Read and write YAML. Reading preserves how the user spelled each value, and records the line of every field."""

from __future__ import annotations

import io
import json
import re
from collections import ChainMap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import yaml
from yaml.composer import Composer
from yaml.resolver import BaseResolver

from slurm_bench.errors import FieldPath, InputError, dotted

MAX_BYTES = 5_000_000
MAX_VALUES = 500_000
MAX_DEPTH = 40
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep."
_TOO_MANY = f"holds more than {MAX_VALUES:,} values once its aliases are expanded."
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\Z", re.ASCII)
_TAG = "tag:yaml.org,2002:"
_PASTE_MISTAKES = {
    r"^ *\u00a0": "this line is indented with a no-break space. Use plain spaces.",
    r"^[ -]*\w[\w.-]*:\u00a0": "a no-break space follows the colon. Use a plain space.",
    r"^```": "this line is a Markdown code fence. Remove it.",
}
"""Patterns that show up in text copied from a web page or a chat, with the message for each."""


class Typed(str):
    """An unquoted number or boolean that Python would spell differently, such as `0.10`, `1e5` or `True`.

    A text field takes the string as the user typed it. A numeric or boolean field takes `value`.
    """

    @property
    def value(self) -> bool | int | float:
        if self.lower() in ("true", "false"):
            return self.lower() == "true"
        digits = self.replace("_", "")
        if digits.lstrip("+-").isdigit():
            return int(digits)
        number = float(digits)
        return int(number) if "." not in digits and number.is_integer() else number


@dataclass(frozen=True)
class Source:
    """The file that a spec was read from. All sources compare equal, so they do not affect the equality of specs."""

    file: str = field(default="", compare=False)
    lines: dict[FieldPath, int] = field(default_factory=dict, compare=False, repr=False)
    """The line number of each field."""
    folder: Path = field(default=Path(), compare=False)
    """The folder against which the spec's relative file names are resolved."""
    named_later: frozenset[str] = field(default=frozenset(), compare=False)
    """File names that `with_` or `--set` added after reading. They are relative to the current folder."""
    inherited: dict[FieldPath, str] = field(default_factory=dict, compare=False, repr=False)
    """The `file:line` of each field in the recipes that this one extends."""

    def find(self, name: str) -> Path:
        """Return the path of a file that the spec names."""
        return (Path() if name in self.named_later else self.folder) / Path(name).expanduser()

    def locate(self, path: FieldPath, variant: str | None = None) -> str:
        """Return the prefix `file:line: ` for a field, or for its nearest enclosing field that the file has.

        The sweep and the named variant are searched first. The prefix is empty if the spec was not read from a file.
        """
        if not self.file:
            return ""
        path = tuple(map(_line_key, path))
        for length in range(len(path), 0, -1):
            part = path[:length]
            for candidate in (("sweep", dotted(part)), ("variants", _line_key(variant or ""), *part), part):
                if candidate in self.lines:
                    return f"{self.file}:{self.lines[candidate]}: "
                if candidate in self.inherited:
                    return f"{self.inherited[candidate]}: "
        return f"{self.file}:1: "


def _line_key(key: str | int) -> str:
    """Normalize one key of a path, so that `--max-model-len` and `max_model_len` find the same line."""
    return str(key).lstrip("-").replace("_", "-")


def scalar(text: str) -> Any:
    """Return the value of an unquoted YAML scalar. Unlike in YAML 1.1, words such as `no` and `on` stay text."""
    if text in ("", "~", "null", "Null", "NULL"):
        return None
    if text in ("true", "false"):
        return text == "true"
    if text in ("True", "TRUE", "False", "FALSE"):
        return Typed(text)
    if len(text) < 100 and _NUMBER.match(text):
        value = Typed(text).value
        if str(value) == text:
            return value
        return text if abs(value) == float("inf") else Typed(text)
    return text


def _error_at(name: str, at: Any, problem: str) -> InputError:
    """Return an error for the file `name`, with the line of `at`, which is a PyYAML event or node."""
    return InputError(f"{name}:{at.start_mark.line + 1}: {problem}")


class _Composer(Composer, BaseResolver):
    """PyYAML's Python composer with limits on depth and size, on top of the faster C parser if that is available."""

    def __init__(self, text: str, name: str) -> None:
        Composer.__init__(self)
        BaseResolver.__init__(self)
        parser = getattr(yaml, "CSafeLoader", yaml.SafeLoader)(text)
        self.check_event, self.peek_event, self.get_event = parser.check_event, parser.peek_event, parser.get_event
        self._name = name
        self._depth = 0
        self._nodes = 0

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        return ""  # `scalar` decides the type of a scalar, so only explicit tags are kept.

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        self._nodes += 1
        if self._depth > MAX_DEPTH:
            raise _error_at(self._name, event, _TOO_DEEP)
        if self._nodes > 2 * MAX_VALUES:  # Keys are nodes too.
            raise _error_at(self._name, event, _TOO_MANY)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again, and PyYAML does not.
        elif event.anchor not in self.anchors:
            raise _error_at(self._name, event, f"the alias *{event.anchor} names no anchor. If it is text, quote it.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


class _Reader:
    """Builds plain data from PyYAML's nodes, and records the line of each key."""

    def __init__(self, name: str, repeated_keys: list[str] | None) -> None:
        self.name = name
        self.repeated_keys = repeated_keys
        self.lines: dict[FieldPath, int] = {}
        self.values = 0

    def read_document(self, text: str) -> Any:
        composer = _Composer(text, self.name)
        document = None
        while composer.check_node():
            start = composer.peek_event()
            data = self.value(composer.get_node(), ())
            if document is None:
                document = data
            elif data is not None:
                raise _error_at(self.name, start, "a second YAML document starts here. Keep one per file.")
        return document

    def value(self, node: Any, path: FieldPath) -> Any:
        self.values += 1
        if len(path) > MAX_DEPTH:
            raise _error_at(self.name, node, _TOO_DEEP)
        if self.values > MAX_VALUES:
            raise _error_at(self.name, node, _TOO_MANY)
        if node.tag and not re.fullmatch(_TAG + "(str|int|float|bool|null|map|seq)", node.tag):
            raise _error_at(self.name, node, f"the tag {node.tag} is not supported. If it is text, quote it.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style or node.tag == _TAG + "str" else scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*path, at)) for at, item in enumerate(node.value)]
        return self.read_mapping(node, path)

    def read_mapping(self, node: yaml.MappingNode, path: FieldPath) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                problem = f"a key in {dotted(path) or 'the file'} is not text. Quote values that hold {{ }}."
                raise _error_at(self.name, key, problem)
            data = self.value(value, (*path, key.value))
            if key.value == "<<":
                inherited = {**self.merged_parents(key, data), **inherited}
            else:
                self.record_line(key, (*path, key.value), repeated=key.value in explicit)
                explicit[key.value] = data
        return {**inherited, **explicit}

    def merged_parents(self, key: yaml.Node, data: Any) -> dict[str, Any]:
        """Return the fields that a `<<` merge key brings in. The first of several mappings takes precedence."""
        parents = data if isinstance(data, list) else [data]
        if not all(isinstance(parent, dict) for parent in parents):
            raise _error_at(self.name, key, "<< takes a mapping, or a list of them.")
        return dict(ChainMap(*parents))

    def record_line(self, key: yaml.Node, path: FieldPath, repeated: bool) -> None:
        where = tuple(map(_line_key, path))
        line = key.start_mark.line + 1
        if repeated:
            problem = f"{dotted(path)} is a duplicate key (first on line {self.lines[where]})."
            if self.repeated_keys is None:
                raise _error_at(self.name, key, f"{problem} Keep one.")
            self.repeated_keys.append(f"line {line}: {problem} The last one is used.")
        self.lines[where] = line


def parse(text: str, name: str, repeated_keys: list[str] | None = None) -> tuple[Any, Source]:
    """Parse one YAML document, and return its data and source. `name` is the file that errors name.

    A repeated key raises `InputError`. If `repeated_keys` is a list, a note is appended to it instead.
    """
    # `${{ max(1, x) }}` is not a valid plain scalar inside [ ] or { }, so its syntax is hidden from the parser.
    masked = re.sub(r"\$\{\{.{0,1000}?\}\}", lambda match: match[0].translate(_HIDE), text, flags=re.DOTALL)
    reader = _Reader(name, repeated_keys)
    try:
        data = reader.read_document(masked)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        rows = text.split("\n")
        if line < len(rows) and re.match(r" *\t", rows[line]):
            raise InputError(f"{name}:{line + 1}: this line is indented with a tab. Use spaces.") from None
        raise InputError(f"{name}:{line + 1}: not valid YAML: {error.problem}. Check indents and quotes.") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    return (data if masked == text else _reveal(data)), Source(name, reader.lines)


_HIDE = {ord(char): 0xF0000 + ord(char) for char in "{}[],"}
"""Maps YAML's flow punctuation to private-use characters. `_REVEAL` maps it back."""
_REVEAL = {hidden: plain for plain, hidden in _HIDE.items()}


def _reveal(data: Any) -> Any:
    if isinstance(data, dict):
        return {_reveal(key): _reveal(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_reveal(item) for item in data]
    return data.translate(_REVEAL) if type(data) is str else data


def open_text(path: Path) -> IO[str]:
    """Open a user's file, which may be UTF-8 or UTF-16 and may have any line ends."""
    file = path.open("rb")
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)))


def read_text(path: str | Path) -> str:
    """Return the text of a recipe, a cluster file or a script. Raises `InputError` if it cannot be read."""
    try:
        with open_text(Path(path).expanduser()) as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{path}: the file is too large: over {MAX_BYTES // 1_000_000} MB.")
    return text


def read(path: str | Path, repeated_keys: list[str] | None = None) -> tuple[Any, Source]:
    """Read and parse a YAML file that must not be empty. `repeated_keys` is as for `parse`."""
    text = read_text(path)
    for pattern, problem in _PASTE_MISTAKES.items():
        if match := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, match.start()) + 1
            raise InputError(f"{path}:{line}: {problem}")
    data, source = parse(text, str(path), repeated_keys)
    if data is None:
        raise InputError(f"{path}:1: the file is empty.")
    return data, replace(source, folder=Path(path).expanduser().absolute().parent)


class _Dumper(yaml.SafeDumper):
    """Writes YAML without anchors, and with indented lists."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _represent_typed(dumper: _Dumper, text: Typed) -> yaml.Node:
    return dumper.represent_scalar(dumper.resolve(yaml.ScalarNode, str(text), (True, False)), str(text))  # type: ignore[no-untyped-call]


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    style = "'" if _NUMBER.match(text) else None
    if re.search("[\r\n\x85\u2028\u2029]", text):
        style = '"'
    return dumper.represent_scalar(_TAG + "str", text, style=style)


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    flat = not any(isinstance(item, dict | list) for item in items)
    return dumper.represent_sequence(_TAG + "seq", items, flow_style=flat)


def _represent_mapping(dumper: _Dumper, data: dict[str, Any]) -> yaml.Node:
    short = len(str(data)) < 70 and all(isinstance(value, int | float) for value in data.values())
    return dumper.represent_mapping(_TAG + "map", data, flow_style=short)


_Dumper.add_representer(Typed, _represent_typed)
_Dumper.add_representer(float, lambda dumper, number: _represent_typed(dumper, Typed(repr(number))))
_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(list, _represent_list)
_Dumper.add_representer(dict, _represent_mapping)


def dump(data: Any) -> str:
    """Return plain data as YAML that `parse` reads back to the same data."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
