"""This module starts the built-in client and checks its loads. The client's code is in `node/client/`."""

from slurm_bench.errors import FieldError
from slurm_bench.spec.load import PointLoad
from slurm_bench.stack.base import PYTHON, AnyDeployment, Route
from slurm_bench.stack.clients.base import ClientStack, Target, is_set
from slurm_bench.stack.routers import engine_stack, router_needs

_SET_BY_A_TRACE = (
    *("prompts", "isl", "osl", "rate", "arrival", "burstiness"),
    *("range_ratio", "shared_prefix", "turns", "precision", "content"),
)


def _check_trace(load: PointLoad) -> None:
    for name in _SET_BY_A_TRACE:
        if is_set(load, name):
            raise FieldError(("load", name), "cannot be combined with a trace, which has its own lengths and times.")
    if load.window == "steady":
        raise FieldError("load.window", "cannot be steady for a trace, which is replayed whole. Remove it.")
    if load.concurrency == 1:
        raise FieldError("load.concurrency", "is the most in flight, and at 1 no trace keeps its times. Remove it.")


class BuiltinStack(ClientStack):
    builtin_only_fields = ()
    always_ignored = ()
    takes_several_urls = True

    def program(self, load: PointLoad, target: Target) -> list[str]:
        return [*PYTHON, "load"]

    def route(self, load: PointLoad, deployment: AnyDeployment) -> Route:
        """This is the first choice of the client's handshake."""
        needs_text = load.prompts or load.content != "random" or router_needs(deployment, load).text_prompts
        if load.api == "completions" and engine_stack(deployment).dialect == "generate" and not needs_text:
            return Route.GENERATE
        return super().route(load, deployment)

    def validate(self, load: PointLoad) -> None:
        super().validate(load)
        if load.trace:
            _check_trace(load)
        for name in ("speed", "block_size", "time_unit"):
            if not load.trace and is_set(load, name):
                raise FieldError(("load", name), "is a trace's. Add load.trace, or remove it.")
        if load.prompts and (load.isl or load.shared_prefix):
            name = "isl" if load.isl else "shared_prefix"
            raise FieldError(
                ("load", name), "cannot be combined with prompts, which have their own lengths. Remove it."
            )
        if load.content == "tasks" and load.prompts:
            raise FieldError("load.content", "describes synthetic prompts, and has no effect on a file's. Remove it.")
        if load.turns > 1 and (load.prompts or load.rate):
            raise FieldError("load.turns", "needs synthetic prompts at a fixed concurrency. Remove prompts and rate.")
