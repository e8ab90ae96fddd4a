import argparse
import shlex

import pytest

from slurm_bench.cli import descriptions
from slurm_bench.cli.parser import build_parser

(COMMANDS,) = (action.choices for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_examples_are_accepted_by_its_parser(name):
    for example in descriptions.examples(name) or ["it has none"]:
        program, *words = shlex.split(example.partition(" >")[0])
        assert (program, build_parser().parse_args(words).command) == ("slurm-bench", name)


@pytest.mark.parametrize("parser", [build_parser(), *COMMANDS.values()], ids=["slurm-bench", *COMMANDS])
def test_help_fits_80_columns(parser, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    lines = parser.format_help().splitlines()
    assert [line for line in lines if len(line) > 80 and not line.startswith("  slurm-bench ")] == []
