"""This module finds `recipes/` and `templates/`: inside the package when installed, and beside it in a checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent


def folder(name: str) -> Path:
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def template(name: str) -> str:
    return (folder("templates") / name).read_text(encoding="utf-8")


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder("recipes").glob("*.yaml"))}
