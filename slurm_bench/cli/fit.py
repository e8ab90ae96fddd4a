"""Handle the command `fit`."""

from argparse import Namespace

import slurm_bench as sb
from slurm_bench.cli import clusters, output
from slurm_bench.plan.fit.report import HEADER
from slurm_bench.spec.parsing.merge import parse_settings


def fit(options: Namespace) -> int:
    bench, settings = sb.Benchmark.from_yaml(options.recipe), parse_settings(options.set)
    result = clusters.with_any(options, lambda cluster: cluster.fit(bench, only=options.only, set=settings))
    if options.json:
        output.as_json(result.to_dict())
    else:
        output.table(HEADER, (role.cells for role in result.roles), left=2)
    for remark in result.remarks:
        output.say(remark if options.json else f"\n{remark}", stderr=options.json)
    return int(result.fits is False)
