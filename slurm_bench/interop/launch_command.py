"""Make a recipe of what starts an engine: a script with its command, or its `--config` file."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from slurm_bench.contract import secret_references, secret_rule
from slurm_bench.contract.environment import GPU_VARIABLES
from slurm_bench.errors import InputError
from slurm_bench.interop import draft as shared
from slurm_bench.interop.draft import Draft, Unsupported
from slurm_bench.interop.shell_script import UNKNOWN, Command, commands_of
from slurm_bench.spec.parsing import pasted, yamlio
from slurm_bench.stack.base import KEY_FLAGS, as_mapping, whole
from slurm_bench.stack.engines import ENGINES

_STARTS = {
    ("vllm", "serve"): "vllm",
    ("-m", "vllm.entrypoints.openai.api_server"): "vllm",
    ("sglang", "serve"): "sglang",
    ("-m", "sglang.launch_server"): "sglang",
    ("-m", "atom.entrypoints.openai_server"): "atom",
    **{("-m", f"dynamo.{engine}"): engine for engine in ("vllm", "sglang", "trtllm")},
}
_TRTLLM = "trtllm-serve"
MENTIONED = re.compile(
    rf"^[^#\n]*((vllm|sglang)\s+serve|(vllm|atom)\.entrypoints|sglang\.launch_server|{_TRTLLM}|-m\s+dynamo\.)",
    re.MULTILINE,
)
_CONFIG_FLAGS = ("config", "extra-llm-api-options", "extra-engine-args")
_LONG_NAMES = {"-tp": "tp", "-dp": "dp", "-pp": "pp", "-ep": "enable-expert-parallel"}
_ONLY_SGLANGS = {"model-path", "tp-size", "dp-size", "mem-fraction-static", "context-length"}
_ONLY_TRTLLMS = {"kv-cache-config", "cuda-graph-config", "moe-config", "enable-attention-dp", "max-seq-len"}
_HARMLESS = ("env", "exec", "nohup", "time", "setsid", "uv", "run")
_WRAPPERS = ("numactl", "taskset")
_PER_PROCESS = re.compile(r"_(PORT|HOST|HOST_IP|IFNAME)$")
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}
NO_MODEL = "MODEL"


@dataclass
class Server:
    engine: str
    args: dict[str, Any]
    env: dict[str, str] = field(default_factory=dict)
    wrapper: list[str] = field(default_factory=list)
    behind_dynamo: bool = False


def is_config(data: Any) -> bool:
    known = {flag for engine in ENGINES.values() for flag in (*engine.owned, engine.context_flag)} | _ONLY_TRTLLMS
    if not isinstance(data, dict) or "deployment" in data or isinstance(data.get("model"), dict):
        return False
    return any(pasted.flag_name(key) in known - {"host", "port", "config"} for key in data)


def _flags_of_config(data: dict[str, Any]) -> dict[str, Any]:
    def typed(value: Any) -> Any:
        return value.value if isinstance(value, yamlio.Typed) and isinstance(value.value, bool) else value

    return {pasted.flag_name(key): typed(value) for key, value in data.items()}


def from_config(data: dict[str, Any]) -> list[Server]:
    args = _flags_of_config(data)
    if args.keys() & _ONLY_TRTLLMS:
        return [Server("trtllm", args)]
    return [Server("sglang" if args.keys() & _ONLY_SGLANGS else "vllm", args)]


def _with_config(args: dict[str, Any], folder: Path, draft: Draft) -> dict[str, Any]:
    """The command line wins over the file."""
    flag = next((flag for flag in _CONFIG_FLAGS if flag in args), None)
    if not flag:
        return args
    name = str(args.pop(flag)).replace(UNKNOWN, "")
    if not (folder / name).is_file():
        raise Unsupported(f"its --{flag} file, {name}, is not beside the script")
    if not isinstance(data := yamlio.read(folder / name)[0], dict):
        raise InputError(f"{name}: expected a mapping of flags.")
    draft.note(f"The flags in {name} are in the recipe.")
    return _flags_of_config(data) | args


def _start_in(words: list[str]) -> tuple[str, int, int] | None:
    """The engine, and where the words that name it begin and end."""
    for at, (first, second) in enumerate(pairwise(words)):
        program = first.rpartition("/")[2]
        if (program, second) in _STARTS:
            python = max((n for n, word in enumerate(words[:at]) if "python" in word), default=0)
            return _STARTS[program, second], python if program == "-m" else at, at + 2
        if program == _TRTLLM and not second.startswith("disaggregated"):
            return "trtllm", at, at + (2 if second == "serve" else 1)
    return None


def _server(command: Command, folder: Path, draft: Draft) -> Server | None:
    start = _start_in(command.words)
    if not start or command.words[0] in ("echo", "printf", "pkill", "pgrep"):
        return None
    engine, begin, end = start
    before, after = command.words[:begin], command.words[end:]
    server = Server(engine, {}, dict(command.env), behind_dynamo=command.words[end - 1].startswith("dynamo."))
    if after and not pasted.is_flag(after[0]):
        server.args["model"] = after[0]
    for name, value in pasted.flags_in(after):
        if server.args.get(name, value) != value:
            draft.note(f"--{name} is given twice, and the last one is used.")
        server.args[_LONG_NAMES.get(name, name)] = value
    _take_prefix(server, before, draft)
    return replace(server, args=_with_config(server.args, folder, draft))


def _take_prefix(server: Server, words: list[str], draft: Draft) -> None:
    assigned = [word for word in words if re.match(r"[A-Z_][A-Z\d_]*=", word)]
    server.env.update(word.partition("=")[::2] for word in assigned)
    rest = [word for word in words if word not in (*assigned, *_HARMLESS)]
    if rest[:1] and rest[0] in _WRAPPERS and UNKNOWN not in "".join(rest):
        server.wrapper = rest
    elif rest:
        draft.note(f"What stands before the engine, from {rest[0].replace(UNKNOWN, '')} on, is not carried over.")


def from_script(text: str, path: Path, draft: Draft) -> list[Server]:
    commands = commands_of(text, str(path))
    found = [(command, _server(command, path.parent, draft)) for command in commands]
    if others := dict.fromkeys(command.words[0].replace(UNKNOWN, "") for command, server in found if not server):
        draft.note(f"The script's other commands are not carried over: {', '.join(list(others)[:12])}.")
    servers = [server for _, server in found if server]
    if any(server.behind_dynamo for server in servers):
        draft.note("The front end's flags are not carried over. Set deployment.router.policy and its args.")
    return servers


def _known(settings: dict[str, Any], spelled: str, draft: Draft) -> dict[str, Any]:
    kept = {}
    for name, value in settings.items():
        words = value if isinstance(value, list) else [value]
        if unknown := [str(word) for word in words if UNKNOWN in str(word)]:
            value = unknown[0].replace(UNKNOWN, "")
            draft.note(f"{spelled}{name} is left out: only running the script would tell {value}. Add it.")
        else:
            kept[name] = value
    return kept


def _env(server: Server, draft: Draft) -> dict[str, str]:
    kept = {}
    for name, value in server.env.items():
        if UNKNOWN in value and secret_rule.names_a_secret(name):
            kept[name] = secret_references.reference(name)
        elif name in GPU_VARIABLES or _PER_PROCESS.search(name):
            draft.note(f"{name} is left out: GPUs, addresses and ports are chosen when the job starts.")
        else:
            kept[name] = value
    return _known(kept, "", draft)


def _role(server: Server) -> str:
    role = as_mapping(server.args.get("kv-transfer-config")).get("kv_role", "")
    mode = server.args.get("disaggregation-mode")
    return str(mode) if mode in _ROLES.values() else _ROLES.get(role, "workers")


def _front_of(server: Server) -> str | None:
    return "dynamo" if server.behind_dynamo else None


def _workers(server: Server, draft: Draft) -> dict[str, Any]:
    args = _known(server.args, "--", draft)
    for flag in args.keys() & set(KEY_FLAGS):
        args[flag] = True
        draft.note(f"The value of --{flag} is left out. A random key is used.")
    if _role(server) != "workers":
        if not re.search("Multi|multi|Offload|Store|LMCache", str(args.get("kv-transfer-config"))):
            args.pop("kv-transfer-config", None)
        args.pop("disaggregation-ib-device", None)
    workers = shared.layout_of(args, server.engine, 1, draft)
    kept = shared.own_args(args, server.engine, shared.router_kind(_front_of(server), draft), workers, draft)
    return {**workers, "args": kept, "env": _env(server, draft), "wrapper": server.wrapper}


def _role_of(servers: list[Server], draft: Draft) -> dict[str, Any]:
    first, *others = (_workers(server, draft) for server in servers)
    if any(other != first for other in others):
        raise Unsupported(f"its {_role(servers[0])} differ from each other, and those of one role must be alike")
    return {**first, "count": first.get("count", 1) * len(servers)} if others else first


def _load(servers: list[Server], draft: Draft) -> dict[str, Any]:
    contexts = (whole(server.args.get(ENGINES[server.engine].context_flag or "")) for server in servers)
    context = min(filter(None, contexts), default=2048)
    draft.note("The load is only a start: set isl, osl and concurrency.")
    return {"isl": min(1024, context // 2), "osl": min(128, context // 4), "concurrency": [1, 8, 64]}


def _variant(servers: list[Server], draft: Draft) -> dict[str, Any]:
    first = servers[0]
    model = str(first.args.get("model") or first.args.get("model-path") or UNKNOWN)
    if UNKNOWN in model:
        model = NO_MODEL
        draft.note(f"The file does not tell the model. Put it in the place of {NO_MODEL}.")
    roles = {role: [server for server in servers if _role(server) == role] for role in map(_role, servers)}
    if set(roles) not in ({"workers"}, {"prefill", "decode"}):
        raise Unsupported(f"it starts {' and '.join(roles)} alone, and a deployment needs both prefill and decode")
    deployment: dict[str, Any] = {"model": model, "engine": {"kind": first.engine}}
    deployment |= {role: _role_of(own, draft) for role, own in roles.items()}
    if "prefill" in roles:
        deployment["transfer"] = shared.transfer_of(roles["prefill"][0].args, first.engine)
    if first.behind_dynamo:
        deployment["router"] = shared.router_for(first.engine, _front_of(first), deployment, draft)
    draft.note("Add deployment.hardware unless the cluster file has it, and engine.image for a container.")
    return {"deployment": deployment, "load": _load(servers, draft)}


def variants(servers: list[Server], draft: Draft) -> dict[str, dict[str, Any]]:
    """Prefill and decode are one deployment, and so are Dynamo's workers. Any other server is a variant of its own."""
    leaders = [server for server in servers if not (server.args.get("node-rank") or server.args.get("headless"))]
    if not leaders:
        raise Unsupported("no command in it starts an engine that takes requests")
    if any(_role(server) != "workers" for server in leaders):
        return {"disaggregated": _variant(leaders, draft)}
    if all(server.behind_dynamo for server in leaders):
        return {"dynamo": _variant(leaders, draft)}
    return {f"server-{number}": _variant([server], draft) for number, server in enumerate(leaders, 1)}
