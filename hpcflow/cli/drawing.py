"""The commands that write a picture or a page."""

from __future__ import annotations

import os

import click

from hpcflow.cli.looking import is_instance, open_run
from hpcflow.cli.options import instance_argument, workflow_options
from hpcflow.graph.front_end import Request, open_front_end
from hpcflow.instance.files import write_whole
from hpcflow.util.errors import InputError, Problem
from hpcflow.views.console import say, show, shown_path

STANDARD_OUTPUT = "-"


def _check_ending(output: str, *endings: str) -> None:
    """Before any work is done. It also keeps a slip of the tab key from replacing a workflow."""
    if output not in ("", STANDARD_OUTPUT) and not output.lower().endswith(endings):
        raise InputError(
            Problem(f"cannot tell what to write to {output}.", f"End it in {' or '.join(endings)}.", "-o")
        )


def _deliver(text: str, output: str) -> None:
    if output == STANDARD_OUTPUT:
        show(text)
        return
    try:
        write_whole(output, [text.encode(errors="replace")])
    except OSError as error:
        raise InputError(Problem(f"cannot write {output}: {error.strerror}.", "Choose another -o.")) from None
    show(shown_path(os.path.abspath(output)))


@click.command(epilog="Example: hpcflow graph examples/collatz/workflow.py -o collatz.svg")
@click.argument("workflow", required=False, default="", metavar="[WORKFLOW|INSTANCE]", type=click.Path())
@click.option(
    "-o",
    "--output",
    default="",
    metavar="FILE",
    type=click.Path(),
    help="An .html, .svg or .dot file, or - for DOT on stdout. Default: NAME-graph.html.",
)
@workflow_options
def graph(request: Request, output: str) -> None:
    """Draw a workflow before it runs, or a run with its states."""
    from hpcflow.control.workflows import front_end_for
    from hpcflow.views.report.graph import diagram_of_run, diagram_of_workflow, render_graph

    _check_ending(output, ".html", ".svg", ".dot")
    if not request.source or is_instance(request.source):
        if request != Request(source=request.source, cwd=request.cwd):
            raise click.UsageError("An instance is drawn as it is, so it takes no inputs or variables.")
        run = open_run(request.source)
        name, diagram = run.manifest.name, diagram_of_run(run)
    else:
        front_end = front_end_for(request)
        workflow = open_front_end(front_end).load(request)
        for warning in workflow.warnings:
            say(f"warning: {warning}")
        name, diagram = workflow.name, diagram_of_workflow(front_end, workflow)
    output = output or f"{name}-graph.html"
    form = "dot" if output == STANDARD_OUTPUT else output.lower().rpartition(".")[2]
    _deliver(render_graph(name, diagram, form), output)


@click.command(epilog="Example: hpcflow report -o run.html")
@instance_argument
@click.option(
    "-o", "--output", default="", metavar="FILE", type=click.Path(), help="Default: NAME-report.html."
)
def report(instance: str | None, output: str) -> None:
    """Write a page of a run's results, failures, timeline and cost."""
    from hpcflow.views.report.page import render_report

    _check_ending(output, ".html", ".htm")
    run = open_run(instance)
    _deliver(render_report(run), output or f"{run.manifest.name}-report.html")
