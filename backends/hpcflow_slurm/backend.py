"""Submit, poll and cancel, with one scheduler command for each call."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from hpcflow.backend import Backend, JobArray, JobKey, Queue, Refused, SchedulerError
from hpcflow.site.model import Capabilities, Site
from hpcflow.util.commands import Reply, run_command
from hpcflow.util.errors import InputError, Problem
from hpcflow_slurm import replies
from hpcflow_slurm.environment import environment_for, find_contact
from hpcflow_slurm.job import Job, describe

BRIEF = 20  # seconds for a question whose answer a run can do without
PREVIEW_WIDTH = 96
LOG_TAIL = 1 << 16


class SlurmBackend(Backend):
    capabilities = Capabilities(mpi_launcher="srun")

    def submit(self, array: JobArray) -> list[str] | Refused:
        job = describe(self.site, array)
        if array.count > 1 and "array" not in job.options:
            return Refused("array_size", "the site file omits --array, so each job is submitted alone")
        reply = self._run(_sbatch(job), array.env, job.script)
        return replies.submitted(reply, array.count, "array" in job.options, self.site.contact)

    def poll(self, prefix: str, known: Mapping[JobKey, str]) -> Queue:
        # By user, in all partitions: asked by id, squeue fails once Slurm has forgotten the job.
        # With its headings, since only they name the cluster of each job.
        argv = ["squeue", f"--user={os.getuid()}", "--all", "--array"]
        clusters = {job.partition(";")[2] for job in known.values()}
        reply = self._run([*argv, f"--format={replies.QUEUE_FORMAT}", *self._clusters({"", *clusters})])
        if replies.query_failed(reply):
            raise SchedulerError(f"squeue failed: {reply.words}")
        return replies.listed(reply.out, prefix, known, self.site.contact)

    def cancel(self, ids: Collection[str], pending_only: bool = False) -> None:
        by_cluster: dict[str, list[str]] = {}
        for job in ids:
            number, _, cluster = job.partition(";")
            by_cluster.setdefault(cluster, []).append(number)
        state = ["--state=PENDING"] if pending_only else []
        for cluster, numbers in by_cluster.items():
            reply = self._run(["scancel", *self._clusters({cluster}), *state, *replies.fold(numbers)])
            if replies.cancel_failed(reply):
                raise SchedulerError(f"scancel failed: {reply.words}")

    def out_of_memory(self, jobs: Mapping[JobKey, str], folder: str) -> Collection[JobKey]:
        killed = {
            key for key in jobs if replies.tells_of_memory(_log_tail(f"{folder}/{key[0]}_{key[1]}.out"))
        }
        # With no accounting, or no record yet, the cause stays unknown.
        rest = {job.partition(";")[0]: key for key, job in jobs.items() if key not in killed}
        if rest and self.site.contact.accounting:
            argv = ["sacct", "--noheader", "--parsable2", "--format=JobID,State", f"--jobs={','.join(rest)}"]
            argv += self._clusters({job.partition(";")[2] for job in jobs.values()})
            reply = run_command(
                argv, environment_for(self.site, os.environ), min(self.site.timing.command, BRIEF)
            )
            killed.update(rest[job] for job in replies.out_of_memory(reply.out) if job in rest)
        return killed

    def survey(self) -> Site:
        from hpcflow_slurm import answers, survey

        site = replace(self.site, contact=find_contact())
        env = environment_for(site, os.environ)
        argv = ["scontrol", "--oneliner", *(f"--clusters={name}" for name in _named_clusters(site)[:1])]
        reply = run_command(argv, env, min(site.timing.command, BRIEF), answers.questions())
        # A command that was cut short may have listed only some of the nodes.
        self.site = survey.fill_in(site, reply.out if reply.status >= 0 else "", env)
        if site.slurm.interface == "pyslurm" and (obstacle := self._pyslurm_obstacle()):
            fix = "Install the pyslurm for this Slurm, or remove `interface: pyslurm` from the site file."
            raise InputError(Problem(obstacle, fix))
        return self.site

    def preview(self, array: JobArray) -> str:
        job = describe(self.site, array)
        lines = ["sbatch"]
        for word in map(shlex.quote, _sbatch(job)[1:]):
            if len(lines[-1]) + len(word) > PREVIEW_WIDTH:
                lines.append(" ")
            lines[-1] += f" {word}"
        return " \\\n".join(lines) + f" <<'END_OF_JOB'\n{job.script}END_OF_JOB"

    def _pyslurm_obstacle(self) -> str:
        """Why pyslurm cannot be used on the surveyed cluster, if it cannot."""
        argv = _through_pyslurm(["check", self.site.contact.version])
        reply = run_command(argv, environment_for(self.site, os.environ), self.site.timing.command)
        return reply.words.splitlines()[-1] if reply.status else ""

    def _run(self, argv: list[str], env: Mapping[str, str] = os.environ, stdin: str = "") -> Reply:
        if self.site.slurm.interface == "pyslurm":
            argv = _through_pyslurm(argv)
        timeout = self.site.timing.command
        return run_command(argv, environment_for(self.site, env), timeout, stdin, replies.RETRYING.encode())

    def _clusters(self, names: set[str]) -> list[str]:
        """The option that reaches these clusters, where the empty name is the site's own."""
        named = _named_clusters(self.site)
        if names == {""} and not named:
            return []  # the option needs accounting, which a site may lack
        if "" in names:
            names = names | {*(named or [self.site.contact.cluster])}
        return [f"--clusters={','.join(sorted(filter(None, names)))}"]


def _named_clusters(site: Site) -> list[str]:
    """The clusters that the site file or the user's environment sends jobs to."""
    variables = site.contact.variables
    named = site.sbatch.get("clusters") or variables.get("SBATCH_CLUSTERS") or variables.get("SLURM_CLUSTERS")
    return named.split(",") if named and isinstance(named, str) else []


def _log_tail(path: str) -> str:
    try:
        with open(path, "rb") as log:
            log.seek(max(os.fstat(log.fileno()).st_size - LOG_TAIL, 0))
            return log.read().decode(errors="replace")
    except OSError:
        return ""


def _sbatch(job: Job) -> list[str]:
    # On the command line, since SBATCH_* variables would override #SBATCH lines.
    options = (f"--{name}" if value is True else f"--{name}={value}" for name, value in job.options.items())
    return ["sbatch", "--parsable", *options]


def _through_pyslurm(argv: list[str]) -> list[str]:
    return [sys.executable, os.path.join(os.path.dirname(__file__), "bindings.py"), *argv]
