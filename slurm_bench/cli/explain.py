"""Handle the command `explain`."""

from argparse import Namespace

import slurm_bench as sb
from slurm_bench import markup
from slurm_bench.cli import output


def _show(explanation: sb.Explanation, with_queues: bool) -> None:
    output.say(f"\n{explanation.title}", "bold")
    output.say(explanation.summary)
    if explanation.remedy:
        output.say(explanation.remedy, "green")
    if explanation.command:
        output.verbatim(f"  {markup.printable(explanation.command)}\n")  # A wrapped command could not be pasted.
    for sentence in explanation.details:
        output.say(sentence)
    header, rows = explanation.queues()
    if with_queues and rows:
        output.say("\nRequests on each worker, on average:")
        output.table(header, rows)


def explain(options: Namespace) -> None:
    run = sb.Run.open(options.run)
    explanations = run.results(probes=options.point is not None).explain(options.point)
    if options.json:
        return output.as_json([explanation.to_dict() for explanation in explanations])
    output.banner(run.directory.simulated)
    for explanation in explanations:
        _show(explanation, with_queues=len(explanations) == 1)
    if not explanations:
        output.say("The run has no points to explain.")
    elif len(explanations) > 1:
        output.say("\nName one point to see each worker's queues.")
    if options.point is None and (time_line := run.status(refresh=False).time_line):
        output.say(f"\n{time_line}")
