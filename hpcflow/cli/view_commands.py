"""The commands that show a run: in the terminal, or as a picture or a page."""

from __future__ import annotations

import contextlib
import gc
import os
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING

import click
import msgspec

from hpcflow.cli.options import instance_argument, workflow_options
from hpcflow.graph.front_end import Request
from hpcflow.graph.model import TaskState
from hpcflow.instance.files import write_whole
from hpcflow.instance.layout import Layout
from hpcflow.instance.manifest import find_instance
from hpcflow.util.errors import HpcflowError, InputError, Problem, did_you_mean
from hpcflow.views.console import show, shown_path, warn

if TYPE_CHECKING:
    from hpcflow.views.loading import LoadedRun

MOST_COMPLETIONS = 200
STATES = list(dict.fromkeys(state.label for state in TaskState))
STANDARD_OUTPUT = "-"


def _open_run(instance: str | None, lazy: bool = False) -> LoadedRun:
    from hpcflow.views.loading import LoadedRun

    gc.disable()  # loading makes no reference cycles, and looking for them in a large run is slow
    return LoadedRun(find_instance(instance), lazy)


def _complete_task(context: click.Context, parameter: click.Parameter, start: str) -> list[str]:
    from hpcflow.views.selection import names_starting

    with contextlib.suppress(HpcflowError, OSError):
        run = _open_run(context.params.get("instance"), lazy=True)
        return list(islice(names_starting(run.graph, start), MOST_COMPLETIONS))
    return []


def _with_task(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the argument TASK and the option --instance."""
    help = "The run. Default: the newest one here."
    command = click.option("--instance", type=click.Path(file_okay=False), metavar="DIR", help=help)(command)
    return click.argument("task", shell_complete=_complete_task)(command)


def _split_list(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    return [word for value in values for word in value.lower().replace(",", " ").split()]


def _parse_states(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    states = _split_list(context, parameter, values)
    for state in states:
        if state not in STATES:
            fix = did_you_mean(state, STATES, f"Choose from: {', '.join(STATES)}.")
            raise click.BadParameter(f"there is no state {state!r}. {fix}")
    return states


def _is_instance(path: str) -> bool:
    """Whether a path is an instance, or is named like one."""
    return os.path.lexists(Layout(path).private) or path.rstrip("/").endswith(".instance")


@click.command(epilog="Example: hpcflow status --watch")
@instance_argument
@click.option("-w", "--watch", is_flag=True, help="Keep it up to date until the run ends.")
@click.option("--all", "every_group", is_flag=True, help="Every group, however many there are.")
@click.option("--json", "as_json", is_flag=True, help="The state and the counts, for scripts.")
def status(instance: str | None, watch: bool, every_group: bool, as_json: bool) -> None:
    """Say where a run stands, and why work waits."""
    from hpcflow.views.status import read_status, show_status, watch_status

    if as_json and watch:
        raise click.UsageError("--json does not go with --watch.")
    layout = find_instance(instance)
    if as_json:
        show(msgspec.json.encode(read_status(layout)).decode())
    else:
        (watch_status if watch else show_status)(layout, every_group)


@click.command(epilog="Example: hpcflow ls 'ExtractRow*' -s failed -c name,host,reason")
@click.argument("names", nargs=-1, metavar="[INSTANCE] [PATTERN]...", type=click.Path())
@click.option(
    "-s",
    "--state",
    "states",
    multiple=True,
    metavar="STATE,...",
    callback=_parse_states,
    shell_complete=lambda context, parameter, start: [state for state in STATES if state.startswith(start)],
    help=f"Only tasks that are {', '.join(STATES[:-1])} or {STATES[-1]}.",
)
@click.option(
    "--sort",
    type=click.Choice(["topo", "name"]),
    default="topo",
    help="Producers first (default), or by name.",
)
@click.option(
    "-c",
    "--columns",
    multiple=True,
    metavar="COLUMN,...",
    callback=_split_list,
    help="Any of: name, state, needs, attempts, exit, job, host, started, time, cpu, memory, folder, run, "
    "branch, output, reason, result. Default: name,state,time,result.",
)
@click.option("--json", "as_json", is_flag=True, help="An object a line, for scripts.")
@click.option("--csv", "as_csv", is_flag=True, help="With parameters and outputs, for a spreadsheet.")
def ls(
    names: tuple[str, ...], states: list[str], sort: str, columns: list[str], as_json: bool, as_csv: bool
) -> None:
    """List a run's tasks, with their outputs or why they failed.

    A PATTERN may hold * and ?, and matches a whole name or whole parts of one.
    """
    from hpcflow.views import listing
    from hpcflow.views.selection import select_tasks

    if as_json + as_csv + bool(columns) > 1:
        raise click.UsageError("Choose one of --json, --csv and --columns.")
    named = bool(names) and (_is_instance(names[0]) or names[0].startswith(("/", "./", "../")))
    run = _open_run(names[0] if named else None)
    tasks = select_tasks(run.state, names[named:], states, by_name=sort == "name")
    if as_csv:
        listing.show_csv(run, tasks)
    elif as_json:
        listing.show_json(run, tasks)
    else:
        listing.show_table(run, tasks, columns or listing.DEFAULT_COLUMNS)


@click.command(epilog="Example: hpcflow view stage1.ExtractRow0")
@_with_task
def view(task: str, instance: str | None) -> None:
    """Show a task's command, inputs, output, attempts and error.

    TASK is a name as `ls` gives it, or the end of one.
    """
    from hpcflow.views.selection import find_task
    from hpcflow.views.task import show_task

    run = _open_run(instance, lazy=True)
    show_task(run, find_task(run.graph, task))


@click.command(epilog="Example: hpcflow logs stage1.ExtractRow0 -f")
@_with_task
@click.option("-f", "--follow", is_flag=True, help="Go on until the task ends.")
@click.option("--stdout", is_flag=True, help="Only its standard output.")
@click.option("--stderr", is_flag=True, help="Only its standard error.")
@click.option("--attempt", type=click.IntRange(min=1), metavar="N", help="Of an earlier attempt.")
def logs(
    task: str, instance: str | None, follow: bool, stdout: bool, stderr: bool, attempt: int | None
) -> None:
    """Print what a task wrote to stdout and stderr."""
    from hpcflow.graph.context import STDERR, STDOUT
    from hpcflow.views.selection import find_task
    from hpcflow.views.task import show_logs

    run = _open_run(instance, lazy=True)
    files = [STDOUT] * (stdout or not stderr) + [STDERR] * (stderr or not stdout)
    show_logs(run, find_task(run.graph, task), files, attempt, follow)


def _check_extension(output: str, *extensions: str) -> None:
    """Refuse a wrong -o before any work is done. This also keeps -o from overwriting a workflow's file."""
    if output not in ("", STANDARD_OUTPUT) and not output.lower().endswith(extensions):
        raise InputError(
            Problem(f"cannot tell what to write to {output}.", f"End it in {' or '.join(extensions)}.", "-o")
        )


def _write_output(text: str, output: str) -> None:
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
    from hpcflow.control.workflows import front_end_for, load_workflow
    from hpcflow.views.report.graph import diagram_of_run, diagram_of_workflow, render_graph

    _check_extension(output, ".html", ".svg", ".dot")
    if not request.source or _is_instance(request.source):
        if request != Request(source=request.source, cwd=request.cwd):
            raise click.UsageError("An instance is drawn as it is, so it takes no inputs or variables.")
        run = _open_run(request.source)
        name, diagram = run.manifest.name, diagram_of_run(run)
    else:
        front_end = front_end_for(request)
        workflow = load_workflow(front_end, request)
        warn(*workflow.warnings)
        name, diagram = workflow.name, diagram_of_workflow(front_end, workflow)
    output = output or f"{name}-graph.html"
    form = "dot" if output == STANDARD_OUTPUT else output.lower().rpartition(".")[2]
    _write_output(render_graph(name, diagram, form), output)


@click.command(epilog="Example: hpcflow report -o run.html")
@instance_argument
@click.option(
    "-o", "--output", default="", metavar="FILE", type=click.Path(), help="Default: NAME-report.html."
)
def report(instance: str | None, output: str) -> None:
    """Write a page of a run's results, failures, timeline and cost."""
    from hpcflow.views.report.page import render_report

    _check_extension(output, ".html", ".htm")
    run = _open_run(instance)
    _write_output(render_report(run), output or f"{run.manifest.name}-report.html")
