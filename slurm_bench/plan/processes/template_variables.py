"""What `{host}`, `{store.port}` and their like stand for in a recipe's commands, args, variables and files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from slurm_bench.contract.placeholders import FILES, LOOPBACK, SCRATCH, host, port
from slurm_bench.errors import FieldError, FieldPath, suggest
from slurm_bench.spec.services import Service
from slurm_bench.stack.base import Role

_SLOT = re.compile(r"(?<!\$)\{([\w.-]+)\}")
_PORT = re.compile(r"(\w+_)?port")
_OF_A_SERVICE = re.compile(r"([\w-]+)\.(host|(?:\w+_)?port)")
_MENTION = re.compile(r"\.(host|\w*port)[}']")
_READ_AS_MAPPING = re.compile(r'\{"([\w-]+\.(?:host|\w*port))": null\}')


def _texts(service: Service) -> list[str]:
    pages = (service.health, service.flush)
    return [*service.command, *service.setup, *filter(None, (*service.env.values(), *pages))]


def _slots_in(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(slot for text in texts for slot in _SLOT.findall(text)))


def _filled(text: str, values: Mapping[str, str]) -> str:
    return _SLOT.sub(lambda found: values.get(found[1], found[0]), text)


def ports_of(service: Service) -> list[str]:
    """Those that its command and its variables name."""
    texts = [*service.command, *service.setup, *filter(None, service.env.values())]
    return [slot for slot in _slots_in(texts) if _PORT.fullmatch(slot)]


def needs_of(name: str, service: Service) -> list[str]:
    named = (found[1] for found in map(_OF_A_SERVICE.fullmatch, _slots_in(_texts(service))) if found)
    return list(dict.fromkeys([*service.needs, *(other for other in named if other != name)]))


@dataclass(frozen=True)
class TemplateVariables:
    services: Mapping[str, Service]
    has_files: bool = False
    one_host: bool = False

    def host(self, node: int) -> str:
        return LOOPBACK if self.one_host else host(node)

    def node_of(self, name: str, asker: int) -> int:
        return asker if self.services[name].per_node else 0

    def process_of(self, name: str, asker: int) -> str:
        """The process of that service which one on the node `asker` uses."""
        return f"{name}-{self.node_of(name, asker)}"

    def values(self, node: int, own: str | None = None) -> dict[str, str]:
        """Without services or files there are none, and braces are only text."""
        values = {"host": self.host(node)} if self.services or self.has_files else {}
        if self.has_files:
            values["files"] = FILES
        for name, service in self.services.items():
            ports = {slot: port(self.process_of(name, node), slot) for slot in ports_of(service)}
            values[f"{name}.host"] = self.host(self.node_of(name, node))
            values |= {f"{name}.{slot}": value for slot, value in ports.items()}
            if name == own:
                values |= ports if service.per_node else {**ports, "scratch": SCRATCH}
        return values

    def fill(self, text: str, node: int, own: str | None = None) -> str:
        if "{" not in text:
            return text
        return _filled(text, self.values(node, own))

    def fill_script(self, text: str, node: int) -> str:
        """It may have a `{host}` of its own."""
        return _filled(text, {slot: value for slot, value in self.values(node).items() if slot != "host"})


def _settings(role: Role) -> Iterator[tuple[FieldPath, str]]:
    yield from ((role.arg_path(flag), json.dumps(value)) for flag, value in role.args.items())
    yield from ((role.env_path(name), value or "") for name, value in role.env.items())
    for name, content in role.deployment.engine.files.items():
        if not isinstance(content, str):
            yield ("deployment", "engine", "files", name), json.dumps(content)


def are_named(role: Role) -> bool:
    """Whether there is anything to check."""
    return bool(role.deployment.services or _MENTION.search(f"{role.args} {role.env} {role.deployment.engine.files}"))


def _check_named(at: FieldPath, text: str, known: Mapping[str, str]) -> None:
    if found := _READ_AS_MAPPING.search(text):
        raise FieldError(at, f'has {{{found[1]}}}, which YAML reads as a mapping. Put it in quotes: "{{{found[1]}}}".')
    for slot in filter(_OF_A_SERVICE.fullmatch, _slots_in([text])):
        if slot not in known:
            hint = suggest(slot, [name for name in known if "." in name]) or "Add it under deployment.services."
            raise FieldError(at, f"names {{{slot}}}, which no service has. {hint}")


def _check_service(name: str, variables: TemplateVariables) -> None:
    service, at = variables.services[name], ("deployment", "services", name)
    own = variables.values(0, name)
    _check_named(at, "\n".join(_texts(service)), own)
    for other in (other for other in service.needs if other not in variables.services):
        raise FieldError((*at, "needs"), f'names "{other}", which is no service. {suggest(other, variables.services)}')
    for field in ("health", "flush"):
        page = getattr(service, field) or ""
        wanted = ["port"] if page.startswith("/") else filter(_PORT.fullmatch, _slots_in([page]))
        for slot in (slot for slot in wanted if slot not in own):
            raise FieldError((*at, field), f"is asked at {{{slot}}}, which the command does not have. Add it there.")
    if service.per_node and "scratch" in _slots_in(_texts(service)):
        raise FieldError(at, "names {scratch}, which only the first node has. Remove it, or per_node.")


def check(roles: Iterable[Role], variables: TemplateVariables) -> None:
    """Raise `FieldError` for a name that stands for nothing, and for services that could never start."""
    for name in variables.services:
        _check_service(name, variables)
    try:
        TopologicalSorter({name: needs_of(name, service) for name, service in variables.services.items()}).prepare()
    except CycleError as error:
        circle = list(reversed(error.args[1]))
        problem = f"could never start, as services need each other in a circle: {' needs '.join(circle)}."
        raise FieldError(("deployment", "services", circle[0]), problem) from None
    known = variables.values(0)
    for role in roles:
        for at, text in _settings(role):
            _check_named(at, text, known)
