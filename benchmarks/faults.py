#!/usr/bin/env python3
"""A fault campaign on the real test cluster, judged by a ledger that the tasks write themselves.

benchmarks/faults.py [FAULTS [SEED]]        # as root; by default 200 faults
"""

import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from cluster import Cluster
from packages import package, shell, use_quick_site
from support import User, wait_until

REPLICAS = 300
NOTE = 'echo "{} $HPCFLOW_TASK" >> "$LEDGER"'
WORK = f"{NOTE.format('start')}; sleep 0.$((%(replica)s % 9 + 1)) && {NOTE.format('end')}"
LYING_SBATCH = """
    #!/bin/sh
    if rm {flag} 2>/dev/null; then
        {sbatch} "$@" >/dev/null && echo lied >> {flag}.done
        echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2
        exit 1
    fi
    exec {sbatch} "$@"
"""


class Round:
    """One run of a workflow under fire. Each fault returns whether it struck."""

    def __init__(self, cluster, folder, rng):
        self.cluster, self.rng = cluster, rng
        self.ledger, self.flag = folder / "ledger", folder / "lie"
        self.user = user = User(folder, ["--backend", "slurm"], {**cluster.env, "LEDGER": str(self.ledger)})
        user.write("bin/sbatch", LYING_SBATCH.format(flag=self.flag, sbatch=shutil.which("sbatch")))
        for name in ("squeue", "scancel", "sinfo", "scontrol", "srun", "sacct"):
            (folder / "bin" / name).symlink_to(shutil.which(name))
        user.env["PATH"] = f"{folder}/bin:{user.env['PATH']}"
        use_quick_site(user, "sbatch: {no-requeue: false, requeue: true}", "limits: {submitted_jobs: 10}")
        # A rule that would prune healthy work, if a killed job were taken for a failed task.
        rule = {"shutdownOn": ["KnownIssue", "Killed", "Cancelled"]}
        flow = package(
            user,
            shell("First", WORK, replicate=REPLICAS, **rule),
            shell("Second", WORK, after="First", **rule),
            shell("Last", WORK.replace("%(replica)s", "0"), after="Second", aggregate=True),
        )
        self.log = (folder / "heads.log").open("a")
        self.head = user.start_submit(flow, stdout=self.log, stderr=self.log)
        wait_until(self.ledger.exists)

    def running_job(self):
        jobs = [job for job, state in self.cluster.queue().items() if state == "RUNNING"]
        return self.rng.choice(jobs) if jobs else None

    def head_kill(self):
        self.head.kill()
        struck = self.head.wait() == -signal.SIGKILL
        time.sleep(self.rng.uniform(0, 1))
        self.head = self.user.start("hpcflow", "resume", self.user.instance, stdout=self.log, stderr=self.log)
        return struck

    def runner_kill(self):
        job = self.running_job()
        return job and self.slurm("scancel", "--batch", "--signal=KILL", job)

    def scancel(self):
        job = self.running_job()
        return job and self.slurm("scancel", job)

    def requeue(self):
        job = self.running_job()
        if not (job and self.slurm("scontrol", "requeue", job)):
            return False
        time.sleep(1)
        self.slurm("scontrol", "update", f"job={job}", "starttime=now")
        return True

    def node_down(self):
        nodes = self.cluster.run("squeue", "-h", "-t", "R", "-o", "%N").split()
        if not nodes:
            return False
        node = self.rng.choice(nodes)
        self.slurm("scontrol", "update", f"nodename={node}", "state=down", "reason=campaign")
        time.sleep(1)
        self.slurm("scontrol", "update", f"nodename={node}", "state=resume")
        for job, state in self.cluster.queue().items():
            if state == "PENDING":  # Slurm holds a requeued job back for minutes
                self.slurm("scontrol", "update", f"job={job}", "starttime=now")
        return True

    def controller_restart(self):
        self.cluster.stop("slurmctld")
        time.sleep(self.rng.uniform(0, 2))
        self.cluster.start("slurmctld")
        wait_until(lambda: self.slurm("squeue"))
        return True

    def lying_sbatch(self):
        self.flag.touch()
        return False  # counted once it has lied

    def slurm(self, *argv):
        return (
            subprocess.run(argv, env={**os.environ, **self.cluster.env}, capture_output=True).returncode == 0
        )

    def play(self):
        faults = [
            self.head_kill,
            self.runner_kill,
            self.scancel,
            self.requeue,
            self.node_down,
            self.lying_sbatch,
        ]
        tally = Counter()
        while self.head.poll() is None:
            # Slurm drains nodes when a killed controller forgets its last jobs.
            self.slurm("scontrol", "update", "nodename=n[1-4]", "state=resume")
            [fault] = self.rng.choices([*faults, self.controller_restart], [3, 3, 3, 2, 2, 3, 1])
            tally[fault.__name__] += bool(fault())
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.head.wait(self.rng.uniform(0.5, 2.5))
        lies = self.flag.with_suffix(".done")
        tally["lying_sbatch"] = len(lies.read_text().split()) if lies.exists() else 0
        return tally

    def judge(self):
        ended, verdict = set(), Counter(tasks=2 * REPLICAS + 1)
        for line in self.ledger.read_text().splitlines():
            event, task = line.split()
            verdict["starts"] += event == "start"
            verdict["repeated after finishing"] += event == "start" and task in ended
            if event == "end":
                ended.add(task)
        verdict["lost"] = verdict["tasks"] - len(ended)
        verdict["jobs left behind"] = len(self.cluster.queue())
        verdict["failed runs"] = int(self.head.returncode != 0)
        return verdict


def main(wanted=200, seed=1):
    rng, faults, verdict = random.Random(seed), Counter(), Counter()
    cluster = Cluster()
    try:
        while faults.total() < wanted:
            folder = Path(tempfile.mkdtemp(prefix="faults-"))
            played = Round(cluster, folder, rng)
            faults.update(played.play())
            verdict.update(found := played.judge())
            print(f"{faults.total()} faults so far; {dict(found)}", file=sys.stderr)
            if sum(found.values()) > found["tasks"] + found["starts"]:
                print(f"kept {folder}", file=sys.stderr)
                cluster.clear()
            else:
                shutil.rmtree(folder)
    finally:
        cluster.down()
    print(json.dumps({"faults": faults.total(), **faults, **verdict}, indent=1))
    return sum(verdict.values()) > verdict["tasks"] + verdict["starts"]


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
