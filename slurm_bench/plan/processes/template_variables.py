"""This module fills in and checks a recipe's template variables, such as `{host}` and `{store.port}`."""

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

_VARIABLE = re.compile(r"(?<!\$)\{([\w.-]+)\}")
_PORT = re.compile(r"(\w+_)?port")
_SERVICE_VARIABLE = re.compile(r"([\w-]+)\.(host|(?:\w+_)?port)")
_MENTION = re.compile(r"\.(host|\w*port)[}']")
"""The end of a service's variable, either in text or in the repr of a mapping that YAML has made of it."""
_READ_AS_MAPPING = re.compile(r'\{"([\w-]+\.(?:host|\w*port))": null\}')
"""The JSON of an unquoted `{store.port}`, which YAML reads as a mapping."""


def _texts(service: Service) -> list[str]:
    pages = (service.health, service.flush)
    return [*service.command, *service.setup, *filter(None, (*service.env.values(), *pages))]


def _variables_in(texts: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(variable for text in texts for variable in _VARIABLE.findall(text)))


def _substitute(text: str, values: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda match: values.get(match[1], match[0]), text)


def service_ports(service: Service) -> list[str]:
    """Return the port variables in a service's command, setup lines and `env`. Each one gets a free port."""
    texts = [*service.command, *service.setup, *filter(None, service.env.values())]
    return [variable for variable in _variables_in(texts) if _PORT.fullmatch(variable)]


def required_services(name: str, service: Service) -> list[str]:
    """Return the services that must be ready before this one: its `needs`, and any whose variables it uses."""
    named = (match[1] for match in map(_SERVICE_VARIABLE.fullmatch, _variables_in(_texts(service))) if match)
    return list(dict.fromkeys([*service.needs, *(other for other in named if other != name)]))


@dataclass(frozen=True)
class TemplateVariables:
    services: Mapping[str, Service]
    has_files: bool = False
    """True if the recipe has `engine.files`."""
    one_host: bool = False
    first_worker_node: int = 0

    def host(self, node: int) -> str:
        return LOOPBACK if self.one_host else host(node)

    def service_node(self, name: str, node: int) -> int:
        """Return the node of the service's instance that a process on `node` uses.

        A `per_node` service runs only beside workers, so a head node uses the instance of the first workers.
        """
        return max(node, self.first_worker_node) if self.services[name].per_node else 0

    def process_name(self, name: str, node: int) -> str:
        """Return the name of the service's process that a process on `node` uses."""
        return f"{name}-{self.service_node(name, node)}"

    def values(self, node: int, in_service: str | None = None) -> dict[str, str]:
        """Return the variables for a process on `node`. `in_service` names the service that the process belongs to.

        A deployment without services or files has no variables, and braces are then only text.
        """
        values = {"host": self.host(node)} if self.services or self.has_files else {}
        if self.has_files:
            values["files"] = FILES
        for name, service in self.services.items():
            ports = {key: port(self.process_name(name, node), key) for key in service_ports(service)}
            values[f"{name}.host"] = self.host(self.service_node(name, node))
            values |= {f"{name}.{key}": value for key, value in ports.items()}
            if name == in_service:
                values |= {**ports, "scratch": SCRATCH}
        return values

    def fill(self, text: str, node: int, in_service: str | None = None) -> str:
        if "{" not in text:
            return text
        return _substitute(text, self.values(node, in_service))

    def fill_script(self, text: str, node: int) -> str:
        """Fill in a script or a text file. `{host}` is left alone, because the script may use it for itself."""
        return _substitute(text, {key: value for key, value in self.values(node).items() if key != "host"})


def _setting_texts(role: Role) -> Iterator[tuple[FieldPath, str]]:
    yield from ((role.arg_path(flag), json.dumps(value)) for flag, value in role.args.items())
    yield from ((role.env_path(name), value or "") for name, value in role.env.items())
    for name, content in role.deployment.engine.files.items():
        if not isinstance(content, str):
            yield ("deployment", "engine", "files", name), json.dumps(content)


def may_use_variables(role: Role) -> bool:
    """Return whether the role has anything for `check` to look at."""
    return bool(role.deployment.services or _MENTION.search(f"{role.args} {role.env} {role.deployment.engine.files}"))


def _check_references(at: FieldPath, text: str, known: Mapping[str, str]) -> None:
    if match := _READ_AS_MAPPING.search(text):
        raise FieldError(at, f'has {{{match[1]}}}, which YAML reads as a mapping. Put it in quotes: "{{{match[1]}}}".')
    for variable in filter(_SERVICE_VARIABLE.fullmatch, _variables_in([text])):
        if variable not in known:
            hint = suggest(variable, [name for name in known if "." in name]) or "Add it under deployment.services."
            raise FieldError(at, f"names {{{variable}}}, which no service has. {hint}")


def _check_service(name: str, variables: TemplateVariables) -> None:
    service, at = variables.services[name], ("deployment", "services", name)
    known = variables.values(0, name)
    _check_references(at, "\n".join(_texts(service)), known)
    for other in service.needs:
        if other not in variables.services:
            hint = suggest(other, variables.services)
            raise FieldError((*at, "needs"), f'names "{other}", which is no service. {hint}')
    for field in ("health", "flush"):
        page = getattr(service, field) or ""
        ports = ["port"] if page.startswith("/") else filter(_PORT.fullmatch, _variables_in([page]))
        if key := next((key for key in ports if key not in known), None):
            raise FieldError((*at, field), f"is asked at {{{key}}}, which the command does not have. Add it there.")
    if service.sees_gpus and not service.per_node and variables.first_worker_node:
        problem = "would see no GPUs, as the service runs on the head node. Remove it, or set per_node."
        raise FieldError((*at, "sees_gpus"), problem)


def check(roles: Iterable[Role], variables: TemplateVariables) -> None:
    """Raise `FieldError` for an undefined variable, and for services that could never start."""
    for name in variables.services:
        _check_service(name, variables)
    graph = {name: required_services(name, service) for name, service in variables.services.items()}
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle = list(reversed(error.args[1]))
        problem = f"could never start, as services need each other in a circle: {' needs '.join(cycle)}."
        raise FieldError(("deployment", "services", cycle[0]), problem) from None
    known = variables.values(0)
    for role in roles:
        for at, text in _setting_texts(role):
            _check_references(at, text, known)
