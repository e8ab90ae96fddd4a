"""This module runs the user's own client command, with the load's values filled into its template variables."""

from __future__ import annotations

from collections.abc import Sequence

from slurm_bench.contract.placeholders import OUT, SEED
from slurm_bench.contract.processes import Tool
from slurm_bench.errors import FieldError
from slurm_bench.spec.load import CustomClient, PointLoad
from slurm_bench.stack.base import AnyDeployment, Route, fill
from slurm_bench.stack.clients.base import ClientStack, Target


class CustomStack(ClientStack):
    unsupported_fields = ("prompts", "turns", "shared_prefix", "range_ratio", "extra_body", "burstiness")

    def program(self, load: PointLoad, target: Target) -> list[str]:
        assert isinstance(load.client, CustomClient)
        address, _, number = target.url.removeprefix("http://").partition(":<<port")
        values = {
            "url": target.url,
            "urls": ",".join(target.front_ends),
            "host": address,
            "port": f"<<port{number}",
            "model": target.model,
            "out": OUT,
            "concurrency": load.concurrency,
            "isl": load.isl,
            "osl": load.osl,
            "requests": load.request_limit,
            "warmup": load.warmup_requests,
            "rate": load.rate,
            "duration": load.duration,
            "seed": SEED,
        }
        return fill(load.client.command, {name: "" if value is None else value for name, value in values.items()})

    def route(self, load: PointLoad, deployment: AnyDeployment) -> Route:
        return Route.ANY

    def check_front_ends(self, load: PointLoad, count: int) -> None:
        assert isinstance(load.client, CustomClient)
        if count > 1 and "{urls}" not in " ".join(load.client.command):
            problem = f"would load only one of the {count} front ends of deployment.router.count."
            raise FieldError("load.client.command", f"{problem} Put {{urls}} in it, which lists all, with commas.")

    def ignored_fields(self, load: PointLoad) -> Sequence[str]:
        """A rate or a duration has an effect only if the command contains its template variable."""
        assert isinstance(load.client, CustomClient)
        command = " ".join(load.client.command)
        unused = [name for name in ("rate", "duration") if f"{{{name}}}" not in command]
        return [*self.always_ignored, "arrival", *unused]

    def tool(self, client: CustomClient) -> Tool | None:
        program = client.command[0]
        return None if "{" in program else Tool(program, program)

    def has_synthetic_prompts(self, load: PointLoad) -> bool:
        return False

    def sets_lengths(self, load: PointLoad) -> bool:
        return load.isl is not None and load.osl is not None
