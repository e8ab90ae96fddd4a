"""This module tells which release of a program a recipe runs, and describes what some releases get wrong."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from slurm_bench.errors import FieldError, FieldPath
from slurm_bench.stack.base import Role, Route, version_key

Release = tuple[int, ...]
"""The numbers of a release, such as (0, 5, 12). It is empty if the release is unknown."""


def in_image_name(pattern: str, image: str | None, aliases: Mapping[str, str]) -> Release:
    """Return the release that the groups of `pattern` find in what an image's alias stands for, or else in its name."""
    for name in (aliases.get(image or "", ""), image or ""):
        if match := re.search(pattern, name):
            return version_key(".".join(match.groups()))
    return ()


def _as_text(release: Release) -> str:
    return ".".join(map(str, release))


@dataclass(frozen=True)
class Product:
    """A program that has releases, such as an engine."""

    title: str
    release: Callable[[Role], Release]
    """Returns the release that a role runs."""
    version_field: str = "engine.version"
    """The field in which a recipe states the release."""


@dataclass(frozen=True)
class KnownFault:
    """A combination of settings that the releases of a product before `mended_in` get wrong.

    An engine lists these in `EngineStack.known_faults`. `plan` refuses the combination on such a release, and warns of
    it where the release is unknown. As with any predicted rejection, an unchanged rerun only warns.
    """

    product: Product
    mended_in: Release
    find: Callable[[Role], FieldPath | None]
    """Returns the recipe's field to report if the role has the combination, and otherwise None."""
    combination: str
    """What the field asks for, such as "is above 1 over MoRI". It follows the field's name in the message."""
    effect: str
    """What the release then does, such as "does not start". It follows the release's name in the message."""
    workaround: str
    """What the user can do without changing the release, such as "give prefill dp: 1"."""
    routes: tuple[Route, ...] = ()
    """If there are any, the fault shows only under a load that is sent to one of these routes."""

    def check(self, role: Role) -> list[str]:
        """Raise `FieldError` if the role has this fault. Return a warning if that depends on an unknown release."""
        release = self.product.release(role)
        if release >= self.mended_in or not (at := self.find(role)):
            return []
        title, mended, field = self.product.title, _as_text(self.mended_in), self.product.version_field
        if not release:
            problem = f"{self.combination}, and {title} before {mended} then {self.effect}."
            return [str(FieldError(at, f"{problem} No release is named: set {field} to have this checked."))]
        raise FieldError(
            at,
            f"{self.combination}, and {title} {_as_text(release)} then {self.effect}. "
            f"Use {title} {mended} or later, or {self.workaround}. If the image already has the fix, set {field}.",
        )
