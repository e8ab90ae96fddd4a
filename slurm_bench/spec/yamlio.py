"""Read and write YAML so that what the user typed survives, with the line of every field."""

from __future__ import annotations

import codecs
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from slurm_bench.errors import FieldPath, InputError, dotted

MAX_BYTES = 5_000_000
MAX_VALUES = 500_000
MAX_DEPTH = 40
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?\Z", re.ASCII)
_TAG = "tag:yaml.org,2002:"
_PASTED = {
    r"^ *\u00a0": "this line is indented with a no-break space. Use plain spaces.",
    r"^[ -]*\w[\w.-]*:\u00a0": "a no-break space follows the colon. Use a plain space.",
    r"^```": "this line is a Markdown code fence. Remove it.",
}


class Typed(str):
    """An unquoted number or boolean that Python would spell differently: `0.10`, `1e5`, `True`.

    A field that wants text takes it as typed; a field that wants the value takes `value`.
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
    """Where a spec was read from. It takes no part in equality."""

    file: str = field(default="", compare=False)
    lines: dict[FieldPath, int] = field(default_factory=dict, compare=False, repr=False)

    def locate(self, path: FieldPath, variant: str | None = None) -> str:
        """`file:line: ` for the nearest thing to `path` that the file holds."""
        if not self.file:
            return ""
        path = tuple(map(_line_key, path))
        for length in range(len(path), 0, -1):
            part = path[:length]
            for candidate in (("sweep", dotted(part)), ("variants", _line_key(variant or ""), *part), part):
                if candidate in self.lines:
                    return f"{self.file}:{self.lines[candidate]}: "
        return f"{self.file}:1: "


def _line_key(key: str | int) -> str:
    return str(key).lstrip("-").replace("_", "-")


def _scalar(text: str) -> Any:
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


class _Reader:
    """Builds plain data from parser events, so that size and depth are bounded before anything is expanded."""

    def __init__(self, text: str, name: str, repeated_keys: list[str] | None) -> None:
        self.events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.name = name
        self.repeated_keys = repeated_keys
        self.lines: dict[FieldPath, int] = {}
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.values = 0

    def fail(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self.name}:{event.start_mark.line + 1}: {problem}")

    def document(self) -> Any:
        documents: list[Any] = []
        for event in self.events:
            if isinstance(event, yaml.DocumentStartEvent):
                documents.append(self.value(next(self.events), ()))
                if sum(document is not None for document in documents) > 1:
                    raise self.fail(event, "a second YAML document starts here. Keep one per file.")
        return next((document for document in documents if document is not None), None)

    def value(self, event: Any, path: FieldPath) -> Any:
        before = self.values
        self.values += 1
        if len(path) > MAX_DEPTH:
            raise self.fail(event, f"nested more than {MAX_DEPTH} levels deep.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise self.fail(event, f"the alias *{event.anchor} names no finished anchor. If it is text, quote it.")
            result, size = self.anchors[event.anchor]
            self.values += size
        elif event.tag and not re.fullmatch(_TAG + "(str|int|float|bool|null|map|seq)", event.tag):
            raise self.fail(event, f"the tag {event.tag} is not supported. If it is text, quote it.")
        elif isinstance(event, yaml.ScalarEvent):
            result = event.value if event.style or event.tag == _TAG + "str" else _scalar(event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            result = []
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                result.append(self.value(item, (*path, len(result))))
        else:
            result = self.mapping(path)
        if self.values > MAX_VALUES:
            raise self.fail(event, f"holds more than {MAX_VALUES:,} values once its aliases are expanded.")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self.anchors[event.anchor] = (result, self.values - before)
        return result

    def mapping(self, path: FieldPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self.fail(
                    event, f"a key in {dotted(path) or 'the file'} is not text. Quote values that hold {{ }}."
                )
            key, line = event.value, event.start_mark.line + 1  # type: ignore[union-attr]
            value = self.value(next(self.events), (*path, key))
            if key == "<<":
                for parent in value if isinstance(value, list) else [value]:
                    if not isinstance(parent, dict):
                        raise self.fail(event, "<< takes a mapping, or a list of them.")
                    inherited = {**parent, **inherited}
                continue
            where = tuple(map(_line_key, (*path, key)))
            if key in own:
                problem = f"{dotted((*path, key))} is a duplicate key (first on line {self.lines[where]})."
                if self.repeated_keys is None:
                    raise self.fail(event, f"{problem} Keep one.")
                self.repeated_keys.append(f"line {line}: {problem} The last one is used.")
            own[key] = value
            self.lines[where] = line
        return {**inherited, **own}


def parse(text: str, name: str, repeated_keys: list[str] | None = None) -> tuple[Any, Source]:
    """Parse one document. A repeated key is an error, unless there is a list to note it in."""
    # `${{ max(1, x) }}` is not a valid plain scalar inside [ ] or { }, so its syntax is hidden from the parser.
    hidden = re.sub(r"\$\{\{.{0,1000}?\}\}", lambda match: match[0].translate(_HIDE), text, flags=re.DOTALL)
    reader = _Reader(hidden, name, repeated_keys)
    try:
        data = reader.document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        rows = text.split("\n")
        if line < len(rows) and re.match(r" *\t", rows[line]):
            raise InputError(f"{name}:{line + 1}: this line is indented with a tab. Use spaces.") from None
        raise InputError(f"{name}:{line + 1}: not valid YAML: {error.problem}. Check indents and quotes.") from None
    except (yaml.YAMLError, UnicodeError) as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    return (data if hidden == text else _reveal(data)), Source(name, reader.lines)


_HIDE = {ord(char): 0xF0000 + ord(char) for char in "{}[],"}
_REVEAL = {hidden: plain for plain, hidden in _HIDE.items()}


def _reveal(data: Any) -> Any:
    if isinstance(data, dict):
        return {_reveal(key): _reveal(value) for key, value in data.items()}
    if isinstance(data, list):
        return [_reveal(item) for item in data]
    return data.translate(_REVEAL) if type(data) is str else data


def read_text(path: str | Path, limit: int = MAX_BYTES) -> str:
    """A file's text, whichever byte-order mark and line ends an editor gave it."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if len(raw) > limit:
        raise InputError(f"{path}: the file is too large: over {limit // 1_000_000} MB.")
    try:
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read(path: str | Path, repeated_keys: list[str] | None = None) -> tuple[Any, Source]:
    text = read_text(path)
    for pattern, problem in _PASTED.items():
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            raise InputError(f"{path}:{line}: {problem}")
    data, source = parse(text, str(path), repeated_keys)
    if data is None:
        raise InputError(f"{path}:1: the file is empty.")
    return data, source


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


def _represent_typed(dumper: _Dumper, text: Typed) -> yaml.Node:
    return dumper.represent_scalar(dumper.resolve(yaml.ScalarNode, str(text), (True, False)), str(text))  # type: ignore[no-untyped-call]


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    style = '"' if re.search("[\r\n\x85\u2028\u2029]", text) else "'" if _NUMBER.match(text) else None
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
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)
