"""This module defines `sb.Endpoint`: a running deployment that is reached through a local URL."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from slurm_bench import markup
from slurm_bench.api.run import Run
from slurm_bench.cluster.connection import connect
from slurm_bench.common import files
from slurm_bench.common.relay import Relay
from slurm_bench.contract import events, wire
from slurm_bench.contract.login import StoreFiles
from slurm_bench.contract.manifest import InboxRecord
from slurm_bench.contract.paths import relative_job_paths, submission_file
from slurm_bench.contract.results import ACTIVE_STATES
from slurm_bench.errors import InputError, SlurmBenchError
from slurm_bench.plan.jobs import Job, ServeTask
from slurm_bench.plan.planner import Plan, build_job
from slurm_bench.plan.resolve import for_route
from slurm_bench.plan.sessions import plan_servers
from slurm_bench.results.table import Results
from slurm_bench.run.store.directory import RunDirectory
from slurm_bench.run.store.writing import new_record, write_inputs, write_submission
from slurm_bench.run.submitting import api_key, new_run, planning, submit
from slurm_bench.run.submitting.new_run import NewRun
from slurm_bench.spec.benchmark import Benchmark, Timeouts
from slurm_bench.spec.load import Load
from slurm_bench.stack.base import Route


class Endpoint:
    """A deployment whose servers are running, as `Cluster.serve` returns it.

    Attributes:
        url: The address on this machine's loopback. It serves OpenAI's API under /v1.
        model: The model name that requests must give.
        api_key: The bearer token that requests need, or None if the deployment has `api-key: false`.
        run: The run that holds the serving job and the results of `measure`.

    Example:
        with cluster.serve(deployment) as endpoint:
            endpoint.chat("What is 2 + 2?")
            endpoint.measure(sb.Load(isl=1024, osl=128, concurrency=[1, 8]))
    """

    def __init__(self, run: Run, job: Job, relay: Relay, progress: bool, api_key: str | None = None) -> None:
        self.run, self._job, self._relay, self._progress = run, job, relay, progress
        self.url = f"http://127.0.0.1:{relay.port}"
        self.model = job.sessions[0].target.model
        self.api_key = api_key

    def chat(self, messages: str | Sequence[Mapping[str, Any]], max_tokens: int = 256, **options: Any) -> str:
        """Send one chat completion request, and return the text of the model's response.

        Args:
            messages: A user's prompt, or a list of messages with `role` and `content`.
            max_tokens: The most tokens to generate.
            **options: Further fields of the request's body, such as `temperature`.

        Returns:
            The content of the response's message, which may be empty.

        Raises:
            SlurmBenchError: The servers cannot be reached, or respond with an HTTP error.

        Example:
            endpoint.chat("Name three colours.", temperature=0)
        """
        import requests

        conversation = [{"role": "user", "content": messages}] if isinstance(messages, str) else list(messages)
        body = {"model": self.model, "messages": conversation, "max_tokens": max_tokens, "stream": False, **options}
        with requests.Session() as session:
            session.trust_env = False  # No proxy for loopback.
            if self.api_key:
                session.headers["Authorization"] = f"Bearer {self.api_key}"
            try:
                response = session.post(f"{self.url}/v1/chat/completions", json=body, timeout=(10, 3600))
            except requests.RequestException:
                raise SlurmBenchError(
                    f"{self.url} does not answer. The job may have ended: see {self.run!r}.status()."
                ) from None
        if not response.ok:
            raise SlurmBenchError(f"The server answered {response.status_code}: {response.text[:300]}")
        return str(response.json()["choices"][0]["message"]["content"] or "")

    def measure(self, load: Load) -> Results:
        """Measure a load on the running servers, and wait for the results.

        The client runs beside the servers, so the SSH tunnel does not affect the metrics.

        Args:
            load: The load to send. Each of its levels gives one point, which is added to `run`.

        Returns:
            The results of this call's points. A point that failed is a row with an error.

        Raises:
            InputError: The load is wrong, sets `starts`, or needs a client image that the job did not fetch.
            ClusterError: The cluster cannot be reached.
            SlurmBenchError: The serving job has ended.

        Example:
            endpoint.measure(sb.Load(isl=8192, osl=1024, concurrency=64)).to_pandas()
        """
        if load.starts != 1:
            raise InputError(
                "load.starts needs the servers to be started anew. Use submit for it, or use load.repeats."
            )
        site, deployment = replace(self._job.site, serving=True), self._job.sessions[0].deployment
        plan, inputs = planning.plan_for(Benchmark(name=self._job.name, deployment=deployment, load=load), site)
        if self.run.status().done:
            raise SlurmBenchError(f"The servers are gone: {self.run!r} has ended.")
        planned = [point for job in plan.jobs for point in job.sessions[0].point_plans.values()]
        fetched = {process.image for process in self._job.task.processes}
        if missing := [point.process.image for point in planned if point.process.image not in (None, *fetched)]:
            raise InputError(
                f"The client's image {missing[0]} was not fetched when the servers started. Use submit for it."
            )
        directory = RunDirectory(self.run.path)
        with directory.locked():
            directory.reload()
            remote_dir, number = directory.submissions[0].remote_dir, len(directory.submissions) + 1
            attempts = directory.next_attempts(plan.points)
            record = new_record(number, site, remote_dir, plan.points, [], attempts)
            write_inputs(directory.path, inputs)
            write_submission(directory.path, replace(record, inbox=InboxRecord(self._job.name, attempts)), [])
            small, links = submit.upload_data_sets(directory, site.cluster, remote_dir)
            contents = submit.encode_files(directory, [*small, directory.path / submission_file(number)])
            # The inbox file is stored last, because the job starts measuring as soon as that file appears.
            inbox_file = relative_job_paths(self._job.name).inbox / f"{number:04}.json"
            numbered = [replace(point, attempt=attempts[point.id]) for point in planned]
            contents[str(inbox_file)] = submit.encode(files.json_bytes(wire.encode(numbered)))
            connect(site.cluster).call(StoreFiles(remote_dir, contents, links=links))
        self.run.wait(progress=self._progress, until=lambda now: all(p.state not in ACTIVE_STATES for p in now.points))
        return self.run.results(attempts=True).filter(lambda row: attempts.get(row.id) == row.attempt)

    def close(self) -> None:
        """Close the local port and cancel the serving job, which frees the GPUs.

        Raises:
            ClusterError: Slurm does not confirm that the job is cancelled.

        Example:
            endpoint.close()
        """
        self._relay.close()
        self.run.cancel()

    def __enter__(self) -> Endpoint:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Endpoint({self.url}, {self.model}{', simulated' if self._job.site.rehearse else ''})"

    def _repr_html_(self) -> str:
        return markup.html_card(f"{self.model} at {self.url}", simulated=self._job.site.rehearse)


def serve(name: str, plan: Plan, idle: float | str, port: int, out: Path | None, progress: bool) -> Endpoint:
    """Submit a job that serves the plan's one deployment, and wait until the servers are ready.

    `name` is the benchmark's name for the run. `Cluster.serve` describes the other arguments and the errors.
    """
    site = plan.site
    if len({point.deployment_digest for point in plan.points}) > 1:
        raise InputError(
            f"The recipe has several deployments. Choose one with --only, such as --only {plan.points[0].id}."
        )
    try:
        idle_s = Timeouts.parse({"stall": idle}).stall
    except InputError:
        raise InputError(f'The idle time-out must be seconds, or a time such as 90s or 15m, not "{idle}".') from None
    point = plan.points[0]
    servers = plan_servers(for_route(point.deployment, Route.ANY, site.cluster), point.timeouts, site)
    job = build_job("serve", name, ServeTask([servers], idle_s))
    key = api_key.resolve(plan.api_key) if job.task.needs_api_key else None
    serving: list[events.Serving] = []
    try:
        relay = Relay("127.0.0.1", port, lambda: connect(site.cluster).open(serving[-1].host, serving[-1].port))
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} cannot be used on this machine: {error}. Choose another.") from None
    with contextlib.ExitStack() as undo:
        undo.callback(relay.close)
        directory = new_run.create(NewRun(name, site, [job], api_key=key), out)
        run = Run(directory)
        undo.callback(run.cancel)

        def is_serving(_: object) -> bool:
            serving.extend(events.every(events.Serving, directory.events(job.name)[-1:]))
            return bool(serving)

        if run.wait(progress=progress, until=is_serving).done:
            end = directory.end(job.name)
            reason = end.error.message if end and end.error else "the job ended"
            raise SlurmBenchError(f"The deployment did not come up: {reason}\n  Its files are in {run.path}.")
        undo.pop_all()
    return Endpoint(run, job, relay, progress, key)
