"""This module defines what `fit` returns."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from slurm_bench import markup
from slurm_bench.plan.fit.layouts import Layout, as_text

HEADER = ("layout", "role", "weights\nGiB/GPU", "KV tokens\nper rank", "request\ntokens", "requests\nper rank", "fits")
WITHOUT_DRAFT = "The weights are without those of the draft model."


@dataclass(frozen=True)
class RoleFit:
    """The memory of one role under one length of request. A figure is None if it cannot be given, and `note` says why.

    Example:
        for role in cluster.fit(bench).roles:
            print(role.role, role.kv_tokens, role.max_requests)
    """

    label: str
    """The label of the points that these figures are for."""
    role: str
    """`worker`, `prefill` or `decode`."""
    weights_gib_per_gpu: float | None
    """The weights on the fullest GPU, with those of a draft model."""
    kv_tokens: int | None
    """The capacity of one DP rank's KV cache."""
    max_requests: int | None
    """How many requests of `request_tokens` one DP rank's KV cache holds at once."""
    fits: bool | None
    """Whether the role is expected to start and to hold one request, or None if that is unknown."""
    request_tokens: int | None
    """The tokens of one request at its end: the prompt and, except in prefill, the output."""
    max_concurrency: int | None
    """`max_requests` for all DP ranks of all the role's workers."""
    source: str | None
    """`estimate`, `log` (the engine logged the figures), or `corrected` (by a log of the layout with other flags)."""
    problem: str
    """Why the role does not fit."""
    is_certain: bool
    """True if the role certainly does not fit, so that `submit` refuses it."""
    smallest_layouts: list[Layout]
    """For a role that does not fit, the layouts with the fewest GPUs that do, such as `{"tp": 8}`."""
    note: str
    """Why a figure is missing, or is less exact than usual."""
    model: str
    """The model, as the recipe names it."""
    concurrencies_beyond: list[int] = field(default_factory=list)
    """The concurrencies of the sweep that are above `max_concurrency`."""
    fitting_flags: dict[str, Any] = field(default_factory=dict)
    """For a role that does not fit, a change of flags with which it fits the same GPUs. None removes a flag."""
    memory_share: float | None = None
    """The `gpu-memory-utilization` or `mem-fraction-static` that the estimate assumes: the recipe's, or the default."""
    budget_gib_per_gpu: float | None = None
    """What that share leaves for the weights and the KV cache, after the engine's overhead."""
    max_running: int | None = None
    """How many requests the recipe's `max-num-seqs` or `max-running-requests` lets one DP rank run at once."""

    @property
    def name(self) -> str:
        """The role as a message names it."""
        return self.label if self.role == "worker" else f"{self.label} ({self.role})"

    @property
    def is_unread(self) -> bool:
        """True if figures are missing because a model or a flag could not be read or is not understood."""
        return self.weights_gib_per_gpu is None or self.note.endswith(WITHOUT_DRAFT)

    @property
    def advice(self) -> str:
        """The flags with which the role would fit, and the smallest layouts that fit as its flags are."""
        changes = [
            f"without {flag}" if to is None else f"with `{flag}: {to}`" for flag, to in self.fitting_flags.items()
        ]
        sentences = [f"It should fit the same GPUs {' and '.join(changes)}."] if changes else []
        if any(isinstance(value, float) for value in self.fitting_flags.values()):
            sentences.append("A higher share leaves less room for activations and CUDA graphs.")
        smallest = "With its present flags, the smallest" if changes else "The smallest"
        texts = list(map(as_text, self.smallest_layouts))
        if len(texts) == 1:
            sentences.append(f"{smallest} layout that fits is {texts[0]}.")
        elif texts:
            sentences.append(f"{smallest} layouts that fit are {', '.join(texts[:-1])} and {texts[-1]}.")
        return " ".join(sentences) or "Give it more GPUs or memory, or a shorter context."

    @property
    def _budget(self) -> str:
        if self.is_certain or self.budget_gib_per_gpu is None:
            return ""
        return (
            f" A memory share of {self.memory_share:g} leaves {max(self.budget_gib_per_gpu, 0):,.1f} GiB for the "
            "weights and the KV cache, after the engine's overhead."
        )

    @property
    def verdict(self) -> str:
        """Why the role does not fit and what would, or an empty text."""
        verb = "does not fit" if self.is_certain else "will probably not fit"
        return f"{self.name} {verb}. {self.problem}{self._budget} {self.advice}" if self.problem else ""

    @property
    def crowding(self) -> str:
        """The concurrency at which the sweep passes the KV cache, as a sentence, or an empty text."""
        if not self.concurrencies_beyond:
            return ""
        return (
            f"{self.name}: The KV cache holds {'' if self.source == 'log' else 'about '}{self.max_concurrency:,} "
            f"requests of {self.request_tokens:,} tokens. The sweep passes that at concurrency "
            f"{self.concurrencies_beyond[0]}, from where requests may wait or be preempted."
        )

    @property
    def cells(self) -> list[str]:
        """The role's row in a table under `HEADER`."""
        weights = "-" if self.weights_gib_per_gpu is None else f"{self.weights_gib_per_gpu:,.1f}"
        counts = ["-" if n is None else f"{n:,}" for n in (self.kv_tokens, self.request_tokens, self.max_requests)]
        return [self.label, self.role, weights, *counts, {True: "yes", False: "no", None: "unknown"}[self.fits]]


@dataclass(frozen=True, repr=False)
class Fit:
    """Whether each role of a benchmark fits its GPUs, and how many requests its KV cache holds.

    Example:
        fit = cluster.fit(bench)
        [role.verdict for role in fit.roles if role.fits is False]
    """

    roles: list[RoleFit]
    """One entry for each role of each deployment, and for each length of request."""

    @classmethod
    def merging(cls, roles: Iterable[RoleFit]) -> Fit:
        """Return a `Fit` with one entry for the deployments of a series whose flags differ without effect on memory."""
        merged: dict[str, RoleFit] = {}
        for role in roles:
            key = repr(replace(role, concurrencies_beyond=[], max_running=None))
            limits = [merged.get(key, role).max_running or 0, role.max_running or 0]
            beyond = {*merged.get(key, role).concurrencies_beyond, *role.concurrencies_beyond}
            merged[key] = replace(
                role, concurrencies_beyond=sorted(beyond), max_running=max(limits) if all(limits) else None
            )
        return cls(list(merged.values()))

    @property
    def fits(self) -> bool | None:
        """False if a role does not fit. Otherwise None if that is unknown for a role, and else True."""
        verdicts = {role.fits for role in self.roles}
        return next((verdict for verdict in (False, None) if verdict in verdicts), True)

    @property
    def notes(self) -> list[str]:
        """Why figures are missing or less exact, with each reason once."""
        texts = []
        for role in (role for role in self.roles if role.note):
            subject = role.model if role.kv_tokens is not None else f"No KV capacity for {role.model}"
            texts.append(f"{subject}: {role.note}")
        return list(dict.fromkeys(texts))

    @property
    def remarks(self) -> list[str]:
        """The sentences that follow the table: verdicts, crowded sweeps, notes, and where the figures come from."""
        texts = [*(role.verdict for role in self.roles), *(role.crowding for role in self.roles), *self.notes]
        capped = [role for role in self.roles if role.max_running and role.max_running < (role.max_requests or 0)]
        if limits := list(dict.fromkeys(f"{role.max_running:,} in {role.name}" for role in capped)):
            texts.append(
                "The recipe's max-num-seqs or max-running-requests lets a rank run fewer requests than its KV cache "
                f"holds. The limits are: {markup.join_first(limits, 4)}" + ("" if limits[4:] else ".")
            )
        sources = {"log": "are from the engine's log of", "corrected": "are corrected by the engine's log of"}
        for source, words in sources.items():
            if names := list(dict.fromkeys(role.name for role in self.roles if role.source == source)):
                texts.append(f"The figures of {markup.join_first(names, 4)} {words} an earlier start on this cluster.")
        return list(dict.fromkeys(filter(None, texts)))

    def to_dict(self) -> dict[str, Any]:
        """Return the data that `slurm-bench fit --json` prints.

        Returns:
            Plain dicts, lists and scalars, which `json.dumps` accepts.
        """
        return {"fits": self.fits, "roles": [asdict(role) for role in self.roles]}

    def __repr__(self) -> str:
        rows = [[title.replace("\n", " ") for title in HEADER], *(role.cells for role in self.roles)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join([*("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), *self.remarks])

    def _repr_html_(self) -> str:
        table = markup.html_table(HEADER, (role.cells for role in self.roles))
        return markup.html_card("GPU memory", table, *map(markup.html_text, self.remarks))
