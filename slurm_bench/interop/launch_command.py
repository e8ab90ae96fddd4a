"""Import a launch script that starts an engine, or an engine's `--config` file."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from slurm_bench.contract import secret_references, secret_rule
from slurm_bench.contract.environment import GPU_VARIABLES
from slurm_bench.errors import InputError
from slurm_bench.interop import translate
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.shell_script import UNKNOWN, Command, read_commands
from slurm_bench.spec.parsing import pasted_flags, yamlio
from slurm_bench.stack.base import KEY_FLAGS, as_int, as_mapping
from slurm_bench.stack.engines import ENGINES

_ENGINE_BY_COMMAND = {
    ("vllm", "serve"): "vllm",
    ("-m", "vllm.entrypoints.openai.api_server"): "vllm",
    ("sglang", "serve"): "sglang",
    ("-m", "sglang.launch_server"): "sglang",
    ("-m", "atom.entrypoints.openai_server"): "atom",
    **{("-m", f"dynamo.{engine}"): engine for engine in ("vllm", "sglang", "trtllm")},
}
"""Each engine's kind, keyed by the two consecutive words of a command that start the engine."""
_TRTLLM = "trtllm-serve"
ENGINE_COMMAND = re.compile(
    rf"^[^#\n]*((vllm|sglang)\s+serve|(vllm|atom)\.entrypoints|sglang\.launch_server|{_TRTLLM}|-m\s+dynamo\.)",
    re.MULTILINE,
)
"""Matches a line of a script that starts an engine, unless the line is a comment."""
_CONFIG_FLAGS = ("config", "extra-llm-api-options", "extra-engine-args")
_LONG_NAMES = {"-tp": "tp", "-dp": "dp", "-pp": "pp", "-ep": "enable-expert-parallel"}
_SGLANG_ONLY_FLAGS = {"model-path", "tp-size", "dp-size", "mem-fraction-static", "context-length"}
_TRTLLM_ONLY_FLAGS = {"kv-cache-config", "cuda-graph-config", "moe-config", "enable-attention-dp", "max-seq-len"}
_IGNORED_PREFIXES = ("env", "exec", "nohup", "time", "setsid", "uv", "run")
"""Words before an engine's command that can be dropped without changing what is measured."""
_WRAPPERS = ("numactl", "taskset")
_ADDRESS_VARIABLE = re.compile(r"_(PORT|HOST|HOST_IP|IFNAME)$")
_ROLE_BY_KV_ROLE = {"kv_producer": "prefill", "kv_consumer": "decode"}
_NO_MODEL = "MODEL"
"""The placeholder for a model that the file does not name."""


@dataclass
class Server:
    """One start of an engine, as a script or a config file describes it."""

    engine: str
    args: dict[str, Any]
    env: dict[str, str] = field(default_factory=dict)
    wrapper: list[str] = field(default_factory=list)
    frontend: str | None = None
    """"dynamo" if the engine is started as a Dynamo worker, and otherwise None."""


def is_config(data: Any) -> bool:
    """Return whether YAML data looks like an engine's `--config` file."""
    flags = {flag for engine in ENGINES.values() for flag in (*engine.owned, engine.context_flag)} | _TRTLLM_ONLY_FLAGS
    if not isinstance(data, dict) or "deployment" in data or isinstance(data.get("model"), dict):
        return False
    return any(pasted_flags.flag_name(key) in flags - {"host", "port", "config"} for key in data)


def from_config(data: dict[str, Any]) -> list[Server]:
    """Return the server of a `--config` file. It is taken to be vLLM unless a key belongs to another engine."""
    args = translate.flags_from_yaml(data)
    if args.keys() & _TRTLLM_ONLY_FLAGS:
        return [Server("trtllm", args)]
    return [Server("sglang" if args.keys() & _SGLANG_ONLY_FLAGS else "vllm", args)]


def _with_config_file(args: dict[str, Any], folder: Path, draft: Draft) -> dict[str, Any]:
    """Replace a flag such as `--config` with the flags in its file. The command line takes precedence."""
    flag = next((flag for flag in _CONFIG_FLAGS if flag in args), None)
    if not flag:
        return args
    name = str(args.pop(flag)).replace(UNKNOWN, "")
    if not (folder / name).is_file():
        raise Unsupported(f"its --{flag} file, {name}, is not beside the script")
    if not isinstance(data := yamlio.read(folder / name)[0], dict):
        raise InputError(f"{name}: expected a mapping of flags.")
    draft.note(f"The flags in {name} are in the recipe.")
    return translate.flags_from_yaml(data) | args


def _find_engine(words: list[str]) -> tuple[str, int, int] | None:
    """Return the engine that a command starts, and the start and end index of the words that name the engine."""
    for at, (first, second) in enumerate(pairwise(words)):
        program = first.rpartition("/")[2]
        if (program, second) in _ENGINE_BY_COMMAND:
            python = max((n for n, word in enumerate(words[:at]) if "python" in word), default=0)
            return _ENGINE_BY_COMMAND[program, second], python if program == "-m" else at, at + 2
        if program == _TRTLLM and not second.startswith("disaggregated"):
            return "trtllm", at, at + (2 if second == "serve" else 1)
    return None


def _parse_server(command: Command, folder: Path, draft: Draft) -> Server | None:
    """Return the server that a command starts, or None if it starts none. `folder` is the script's folder."""
    start = _find_engine(command.words)
    if not start or command.words[0] in ("echo", "printf", "pkill", "pgrep"):
        return None
    engine, begin, end = start
    before, after = command.words[:begin], command.words[end:]
    frontend = "dynamo" if command.words[end - 1].startswith("dynamo.") else None
    server = Server(engine, {}, dict(command.env), frontend=frontend)
    if after and not pasted_flags.is_flag(after[0]):
        server.args["model"] = after[0]
    for name, value in pasted_flags.flags_in(after):
        if server.args.get(name, value) != value:
            draft.note(f"--{name} is given twice, and the last one is used.")
        server.args[_LONG_NAMES.get(name, name)] = value
    _apply_prefix(server, before, draft)
    return replace(server, args=_with_config_file(server.args, folder, draft))


def _apply_prefix(server: Server, words: list[str], draft: Draft) -> None:
    """Set the server's variables and wrapper from the words that come before the engine in its command."""
    assigned = [word for word in words if re.match(r"[A-Z_][A-Z\d_]*=", word)]
    server.env.update(word.partition("=")[::2] for word in assigned)
    rest = [word for word in words if word not in (*assigned, *_IGNORED_PREFIXES)]
    if rest and rest[0] in _WRAPPERS and UNKNOWN not in "".join(rest):
        server.wrapper = rest
    elif rest:
        draft.note(f"What stands before the engine, from {rest[0].replace(UNKNOWN, '')} on, is not carried over.")


def from_script(text: str, path: Path, draft: Draft) -> list[Server]:
    """Return the servers that a script starts, and note its other commands."""
    parsed = [(command, _parse_server(command, path.parent, draft)) for command in read_commands(text, str(path))]
    if others := dict.fromkeys(command.words[0].replace(UNKNOWN, "") for command, server in parsed if not server):
        draft.note(f"The script's other commands are not carried over: {', '.join(list(others)[:12])}.")
    servers = [server for _, server in parsed if server]
    if any(server.frontend for server in servers):
        draft.note("The front end's flags are not carried over. Set deployment.router.policy and its args.")
    return servers


def _without_unknown(settings: dict[str, Any], prefix: str, draft: Draft) -> dict[str, Any]:
    """Drop, with a note, the settings whose values only running the script would show. `prefix` is for the note."""
    kept = {}
    for name, value in settings.items():
        words = value if isinstance(value, list) else [value]
        if unknown := [str(word) for word in words if UNKNOWN in str(word)]:
            value = unknown[0].replace(UNKNOWN, "")
            draft.note(f"{prefix}{name} is left out: only running the script would tell {value}. Add it.")
        else:
            kept[name] = value
    return kept


def _env(server: Server, draft: Draft) -> dict[str, str]:
    kept = {}
    for name, value in server.env.items():
        if UNKNOWN in value and secret_rule.names_a_secret(name):
            kept[name] = secret_references.reference(name)
        elif name in GPU_VARIABLES or _ADDRESS_VARIABLE.search(name):
            draft.note(f"{name} is left out: GPUs, addresses and ports are chosen when the job starts.")
        else:
            kept[name] = value
    return _without_unknown(kept, "", draft)


def _role(server: Server) -> str:
    role = as_mapping(server.args.get("kv-transfer-config")).get("kv_role", "")
    mode = server.args.get("disaggregation-mode")
    return str(mode) if mode in _ROLE_BY_KV_ROLE.values() else _ROLE_BY_KV_ROLE.get(role, "workers")


def _workers(server: Server, draft: Draft) -> dict[str, Any]:
    """Return the recipe's section for the workers that one server becomes."""
    args = _without_unknown(server.args, "--", draft)
    for flag in sorted(args.keys() & set(KEY_FLAGS)):
        args[flag] = True
        draft.note(f"The value of --{flag} is left out. A random key is used.")
    if _role(server) != "workers":
        if not re.search("Multi|multi|Offload|Store|LMCache", str(args.get("kv-transfer-config"))):
            args.pop("kv-transfer-config", None)
        args.pop("disaggregation-ib-device", None)
    workers = translate.layout_from_flags(args, server.engine, 1, draft)
    kept = translate.user_args(args, server.engine, translate.router_kind(server.frontend, draft), workers, draft)
    return {**workers, "args": kept, "env": _env(server, draft), "wrapper": server.wrapper}


def _role_workers(servers: list[Server], draft: Draft) -> dict[str, Any]:
    """Return the recipe's section for all servers of one role. Raises `Unsupported` if they differ."""
    first, *others = (_workers(server, draft) for server in servers)
    if any(other != first for other in others):
        raise Unsupported(f"its {_role(servers[0])} differ from each other, and those of one role must be alike")
    return {**first, "count": first.get("count", 1) * len(servers)} if others else first


def _starter_load(servers: list[Server], draft: Draft) -> dict[str, Any]:
    """Return a small load that fits the servers' context length, since a script describes no load."""
    contexts = (as_int(server.args.get(ENGINES[server.engine].context_flag or "")) for server in servers)
    context = min(filter(None, contexts), default=2048)
    draft.note("The load is only a start: set isl, osl and concurrency.")
    return {"isl": min(1024, context // 2), "osl": min(128, context // 4), "concurrency": [1, 8, 64]}


def _variant(servers: list[Server], draft: Draft) -> dict[str, Any]:
    first = servers[0]
    model = str(first.args.get("model") or first.args.get("model-path") or UNKNOWN)
    if UNKNOWN in model:
        model = _NO_MODEL
        draft.note(f"The file does not tell the model. Put it in the place of {_NO_MODEL}.")
    roles = {role: [server for server in servers if _role(server) == role] for role in map(_role, servers)}
    if set(roles) not in ({"workers"}, {"prefill", "decode"}):
        raise Unsupported(f"it starts {' and '.join(roles)} alone, and a deployment needs both prefill and decode")
    deployment: dict[str, Any] = {"model": model, "engine": {"kind": first.engine}}
    deployment |= {role: _role_workers(members, draft) for role, members in roles.items()}
    if "prefill" in roles:
        deployment["transfer"] = translate.transfer_kind(roles["prefill"][0].args, first.engine)
    if first.frontend:
        deployment["router"] = translate.choose_router(first.engine, first.frontend, deployment, draft)
    draft.note("Add deployment.hardware unless the cluster file has it, and engine.image for a container.")
    return {"deployment": deployment, "load": _starter_load(servers, draft)}


def variants(servers: list[Server], draft: Draft) -> dict[str, dict[str, Any]]:
    """Return the variants for these servers, by name.

    Prefill and decode servers form one deployment, and so do Dynamo's workers. Any other server is a separate variant.
    """
    leaders = [server for server in servers if not (server.args.get("node-rank") or server.args.get("headless"))]
    if not leaders:
        raise Unsupported("no command in it starts an engine that takes requests")
    if any(_role(server) != "workers" for server in leaders):
        return {"disaggregated": _variant(leaders, draft)}
    if all(server.frontend for server in leaders):
        return {"dynamo": _variant(leaders, draft)}
    return {f"server-{number}": _variant([server], draft) for number, server in enumerate(leaders, 1)}
