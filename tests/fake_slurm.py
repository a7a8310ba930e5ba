"""A stand-in for Slurm that needs no root and no port, for machines where the real test cluster cannot start.

    fake_slurm.py controller        schedules and runs the jobs, until its stdin is closed
    fake_slurm.py sbatch ARGUMENTS  and likewise squeue, scancel and scontrol

The cluster is the JSON file $SLURM_CONF, and its queue is a file beside that. A job is a real local process
on one pretended node. There are no job steps, GPUs, or limits from accounting. It imports nothing of hpcflow,
and tests/slurm/test_fake_slurm.py holds it to the real Slurm's behaviour.
"""

import argparse
import contextlib
import fcntl
import json
import os
import re
import select
import shlex
import signal
import subprocess
import sys
import time

# Those that are not imitated fail, so that a test never reaches a Slurm that the machine really has.
COMMANDS = ("sbatch", "squeue", "scancel", "scontrol", "sacct", "sacctmgr", "sinfo", "srun")
TICK = 0.03
ACTIVE = ("PENDING", "RUNNING", "COMPLETING")
REQUEUE_DELAY = 120
PR_SET_CHILD_SUBREAPER = 36


class Failure(Exception):
    """A command prints this after "error:", and exits with 1."""


def install_commands(folder):
    """Write Slurm's commands into a folder, for PATH."""
    for command in COMMANDS:
        argv = shlex.join([sys.executable, "-IS", os.path.abspath(__file__), command])
        with open(f"{folder}/{command}", "w") as file:
            file.write(f'#!/bin/sh\nexec {argv} "$@"\n')
        os.chmod(file.name, 0o755)


def path(name):
    return os.path.join(os.path.dirname(os.environ["SLURM_CONF"]), name)


def read_json(file_name):
    with open(file_name) as file:
        return json.load(file)


def write_json(file_name, data):
    with open(f"{file_name}.new", "w") as file:
        file.write(json.dumps(data))
    os.replace(file.name, file_name)  # a command may be killed at any moment


@contextlib.contextmanager
def locked_state(timeout):
    """The queue, which is saved afterwards. Whoever keeps the lock imitates a controller that hangs."""
    deadline = time.monotonic() + timeout
    with open(path("lock"), "a") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise Failure("Socket timed out on send/recv operation")
            time.sleep(0.005)
        state = read_json(path("state"))
        before = json.dumps(state)
        yield state
        if json.dumps(state) != before:
            write_json(path("state"), state)


def minutes(text):
    """Of a time like 5, 1:30:00 or 1-0. Zero is no limit."""
    days, _, rest = text.replace("INFINITE", "0").rpartition("-")
    parts = [int(part) for part in rest.split(":")]
    if days or len(parts) == 3:
        return int(days or 0) * 1440 + parts[0] * 60 + sum(parts[1:2])
    return parts[0]


def clock(total):
    """Minutes, as scontrol prints them."""
    return f"{total // 60:02}:{total % 60:02}:00" if total else "UNLIMITED"


def ranges(text):
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", text):
        yield from range(int(first), int(last or first) + 1)


def named_jobs(state, word):
    """The jobs that have not ended, for an id like 7, 7_2 or 7_[0-2,9]."""
    number, _, indices = word.partition("_")
    jobs = (job for job in state["jobs"] if job["number"] == int(number) and job["state"] in ACTIVE)
    return [job for job in jobs if not indices or job["index"] in ranges(indices)]


def job_id(job):
    return str(job["number"]) + ("" if job["index"] is None else f"_{job['index']}")


def end(job, final_state):
    """Have a job end, or return to the queue if `final_state` is PENDING. The controller signals it."""
    if job["state"] == "PENDING":
        job.update(state=final_state, ended_at=time.time())
    else:
        job.update(state="COMPLETING", final_state=final_state)


def parser_for(command, values, flags):
    """Options like "-o/--output". Those with values default to variables such as SBATCH_ACCOUNT."""
    parser = argparse.ArgumentParser(command, add_help=False, allow_abbrev=False)
    for names in values.split():
        variable = names.rpartition("--")[2].replace("-", "_").replace("time", "timelimit")
        parser.add_argument(*names.split("/"), default=os.environ.get(f"{command}_{variable}".upper(), ""))
    for names in flags.split():
        parser.add_argument(*names.split("/"), action="store_true")
    parser.add_argument("words", nargs="*")
    return parser


def sbatch(conf, argv):
    parser = parser_for(
        "sbatch",
        "-J/--job-name --array -A/--account -p/--partition --nodes -n/--ntasks --ntasks-per-node"
        " --cpus-per-task --mem -t/--time --exclude --chdir -o/--output --open-mode --begin"
        " --clusters --wrap",
        "--parsable --hold --exclusive --requeue --no-requeue",
    )
    options = parser.parse_args(argv)
    if options.words:
        with open(options.words[0], errors="surrogateescape") as file:
            script = file.read()
    else:
        script = f"#!/bin/sh\n{options.wrap}\n" if options.wrap else os.fsdecode(sys.stdin.buffer.read())
    directives = shlex.split(" ".join(re.findall(r"^#SBATCH (.*)", script, re.MULTILINE)))
    options = parser.parse_args([*directives, *argv])

    partition = options.partition or "batch"
    if partition not in conf["partitions"]:
        print(f"sbatch: error: invalid partition specified: {partition}", file=sys.stderr)
        raise Failure("Batch job submission failed: Invalid partition name specified")
    indices = list(ranges(options.array)) or [None]
    if options.array and max(indices) >= conf["MaxArraySize"]:
        raise Failure("Batch job submission failed: Invalid job array specification")
    if int(options.nodes or 1) > 1:
        raise Failure("Batch job submission failed: the fake Slurm has no jobs of several nodes")
    cpus = int(options.ntasks_per_node or options.ntasks or 1) * int(options.cpus_per_task or 1)
    cpus = conf["cpus"] if options.exclusive else cpus
    asked = int(options.mem.rstrip("MG") or 0) * (1024 if options.mem.endswith("G") else 1)
    memory = (asked or conf["mem"]) if options.mem else cpus * conf["mem"] // conf["cpus"]
    if cpus > conf["cpus"] or memory > conf["mem"]:
        raise Failure("Batch job submission failed: Requested node configuration is not available")

    env = {**os.environ, **({"SLURM_MEM_PER_NODE": str(memory)} if options.mem else {})}
    launch = {"env": env, "chdir": options.chdir or os.getcwd(), "output": options.output}
    job = {
        "name": options.job_name or "sbatch",
        "account": options.account,
        "partition": partition,
        "cpus": cpus,
        "memory": memory,
        "minutes": minutes(options.time or "0"),
        "exclude": options.exclude.split(","),
        "held": options.hold,
        "begin": time.time() + int(options.begin.removeprefix("now") or 0),
        "state": "PENDING",
        "node": "",
    }
    with locked_state(conf["MessageTimeout"]) as state:
        number = job["number"] = state["next_id"]
        state["next_id"] += len(indices)
        state["jobs"] += ({**job, "index": index, "own_id": number + at} for at, index in enumerate(indices))
        write_json(path(f"{number}.json"), launch)
        with open(path(f"{number}.sh"), "w", errors="surrogateescape") as file:
            file.write(script)
        os.chmod(file.name, 0o700)
    if options.parsable:
        return f"{number};test" if options.clusters else str(number)
    return f"Submitted batch job {number}"


def squeue(conf, argv):
    """Array elements always get a line each, as with --array."""
    values = "--user -o/--format --states --partition --clusters"
    options = parser_for("squeue", values, "--all -r/--array -h/--noheader").parse_args(argv)
    states = options.states.split(",") if options.states else ACTIVE
    # As in Slurm, root sees hidden partitions too.
    hidden = [name for name, keys in conf["partitions"].items() if keys["Hidden"] == "YES" and os.getuid()]
    layout = options.format or "%i %P %j %T %N"
    lines = [] if options.noheader else ["CLUSTER: test"] * bool(options.clusters) + ["JOBID"]
    with locked_state(conf["MessageTimeout"]) as state:
        jobs = state["jobs"]
    for job in jobs:
        if job["partition"] in hidden and not options.all:
            continue
        if (job["state"] in states or "all" in states) and options.partition in ("", job["partition"]):
            fields = {
                "i": job_id(job),
                "T": job["state"],
                "r": (obstacle(conf, job) or "Resources") if job["state"] == "PENDING" else "None",
                "j": job["name"],
                "N": job["node"],
                "P": job["partition"],
                "a": job["account"],
                "l": clock(job["minutes"]).removeprefix("00:"),
            }
            lines.append(re.sub(r"%(\w)", lambda match: fields[match[1]], layout))  # noqa: B023
    return "\n".join(lines)


def scancel(conf, argv):
    options = parser_for("scancel", "--state --clusters", "").parse_args(argv)
    with locked_state(conf["MessageTimeout"]) as state:
        for job in (job for word in options.words for job in named_jobs(state, word)):
            if options.state in ("", job["state"]):
                end(job, "CANCELLED")
    return ""


def scontrol(conf, argv):
    with locked_state(conf["MessageTimeout"]) as state:
        if argv[0] == "--oneliner":  # with the `show` commands on stdin
            return describe_cluster(conf)
        change_state(state, *argv)
    return ""


def change_state(state, action, *words):
    """scontrol's requeue and release, and its update of a node's state or a job's start or partition."""
    keys = dict(word.split("=", 1) for word in words if "=" in word)
    if "nodename" in keys:
        node, is_down = keys["nodename"], keys["state"] == "down"
        state["down"] = [other for other in state["down"] if other != node] + [node] * is_down
        for job in state["jobs"]:
            if is_down and job["node"] == node and job["state"] == "RUNNING":
                end(job, "NODE_FAIL")
        return
    if not (jobs := named_jobs(state, keys.get("job") or words[0])):
        raise Failure("Invalid job id specified")
    for job in jobs:
        if action == "requeue":
            end(job, "PENDING")
            job["begin"] = time.time() + REQUEUE_DELAY
        elif action == "release":
            job["held"] = False
        elif "starttime" in keys:
            job["begin"] = time.time()
        else:
            job["partition"] = keys["partition"]


def describe_cluster(conf):
    lines = [
        f"AccountingStorageType = accounting_storage/{'slurmdbd' if conf['accounting'] else 'none'}",
        "ClusterName = test",
        f"DefMemPerCPU = {conf['mem'] // conf['cpus']}",
        f"MaxArraySize = {conf['MaxArraySize']}",
        "SelectType = select/cons_tres",
        "SelectTypeParameters = CR_CORE_MEMORY",
        "SLURM_VERSION = 24.11.0",
    ]
    for name, keys in conf["partitions"].items():
        times = {key: clock(minutes(value)) for key, value in keys.items() if key.endswith("Time")}
        lines.append(" ".join(map("=".join, {"PartitionName": name, **keys, **times}.items())))
    size = f"CoresPerSocket={conf['cpus']} CPUTot={conf['cpus']} RealMemory={conf['mem']} Sockets=1"
    lines += (f"NodeName={node} {size} Partitions={','.join(conf['partitions'])}" for node in conf["nodes"])
    return "\n".join(lines)


def obstacle(conf, job):
    """Why a pending job would not start even on an empty cluster, if there is a reason."""
    if job["held"]:
        return "JobHeldUser"
    if job["begin"] > time.time():
        return "BeginTime"
    longest = minutes(conf["partitions"][job["partition"]]["MaxTime"])
    return "PartitionTimeLimit" if 0 < longest < job["minutes"] else ""


def free_node(conf, state, job):
    for node in conf["nodes"]:
        there = [other for other in state["jobs"] if other["node"] == node and other["state"] in ACTIVE]
        cpus, memory = (sum(other[key] for other in (*there, job)) for key in ("cpus", "memory"))
        if cpus <= conf["cpus"] and memory <= conf["mem"] and node not in (*job["exclude"], *state["down"]):
            return node
    return ""


def controller(conf):
    """Start and end the jobs, each under a supervisor of its own. When stdin closes, end them all."""
    closing, jobs = False, []
    while not closing or any(job["state"] in ACTIVE for job in jobs):
        closing = bool(select.select([sys.stdin], [], [], 0)[0])
        time.sleep(TICK)
        with locked_state(float("inf")) as state:
            oldest = time.time() - conf["MinJobAge"]
            jobs = [job for job in state["jobs"] if job["state"] in ACTIVE or job["ended_at"] > oldest]
            state["jobs"] = jobs
            for job in jobs:
                if closing and job["state"] in ACTIVE:
                    end(job, "CANCELLED")
                if job["state"] in ("RUNNING", "COMPLETING"):
                    follow(job)
                elif job["state"] == "PENDING" and not obstacle(conf, job):
                    start(conf, job, free_node(conf, state, job))


def start(conf, job, node):
    if node:
        limit = job["minutes"] or minutes(conf["partitions"][job["partition"]]["MaxTime"]) or 365 * 1440
        job.update(state="RUNNING", node=node, final_state="", end_time=int(time.time()) + 60 * limit)
        argv = [sys.executable, "-IS", __file__, "supervise", json.dumps(job)]
        # Blocked from the start, so that the supervisor can neither miss the signal nor die of it.
        job["pid"] = os.posix_spawn(argv[0], argv, os.environ, setsigmask=[signal.SIGTERM])


def follow(job):
    """Note the end of a job that has started, or tell its supervisor to end it."""
    exited, status = os.waitpid(job["pid"], os.WNOHANG)
    if exited:
        final_state = job["final_state"] or ("FAILED" if status else "COMPLETED")
        job.update(state=final_state, node="", ended_at=time.time())
    elif job["state"] == "COMPLETING":
        os.kill(job["pid"], signal.SIGTERM)
    elif time.time() > job["end_time"]:
        end(job, "TIMEOUT")


def supervise(conf, job):
    """Run one job's script as slurmstepd does, and leave none of its processes behind."""
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans stay our descendants
    launch = read_json(path(f"{job['number']}.json"))
    with open(os.path.join(launch["chdir"], log_name(launch["output"], job)), "ab") as log:
        script = subprocess.Popen(
            [path(f"{job['number']}.sh")],
            env={**launch["env"], **job_variables(job)},
            cwd=launch["chdir"],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, []),
        )
    kill_at = float("inf")
    while script.poll() is None and time.monotonic() < kill_at:
        if signal.sigtimedwait([signal.SIGTERM], TICK) and kill_at == float("inf"):
            kill_at = time.monotonic() + conf["KillWait"]
            signal_descendants(signal.SIGCONT)  # Slurm sends this to all before it sends SIGTERM to any
            signal_descendants(signal.SIGTERM)
        reap_orphans(script.pid)
    with contextlib.suppress(ChildProcessError):
        while True:
            signal_descendants(signal.SIGKILL)
            os.wait()
    sys.exit(script.returncode != 0)


def log_name(pattern, job):
    if "\\" in pattern:  # which turns off all of Slurm's replacements
        return re.sub(r"\\(.)", r"\1", pattern)
    index = 2**32 - 2 if job["index"] is None else job["index"]
    values = {"%": "%", "a": index, "A": job["number"], "j": job["own_id"]}
    return re.sub(r"%([%aAj])", lambda match: str(values[match[1]]), pattern or "slurm-%j.out")


def job_variables(job):
    variables = {
        "SLURM_JOB_ID": job["own_id"],
        "SLURM_JOB_NAME": job["name"],
        "SLURM_JOB_PARTITION": job["partition"],
        "SLURM_JOB_NUM_NODES": 1,
        "SLURM_JOB_END_TIME": job["end_time"],
        "SLURM_CLUSTER_NAME": "test",
        "SLURMD_NODENAME": job["node"],
    }
    if job["index"] is not None:
        variables.update(SLURM_ARRAY_JOB_ID=job["number"], SLURM_ARRAY_TASK_ID=job["index"])
    return {name: str(value) for name, value in variables.items()}


def signal_descendants(number):
    children = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(pid))
    family = [os.getpid()]
    for pid in family:
        family += children.get(pid, ())
    for pid in family[1:]:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def reap_orphans(script):
    """Collect the children that have ended, apart from the script, whose status its Popen collects."""
    with contextlib.suppress(ChildProcessError):
        while (
            ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        ) and ended.si_pid != script:
            os.waitpid(ended.si_pid, 0)


def main(command, *argv):
    try:
        conf = read_json(os.environ["SLURM_CONF"])
    except (KeyError, OSError, ValueError):
        sys.exit(f"{command}: fatal: Could not establish a configuration source")
    if command == "controller":
        controller(conf)
    elif command == "supervise":
        supervise(conf, json.loads(argv[0]))
    elif action := {"sbatch": sbatch, "squeue": squeue, "scancel": scancel, "scontrol": scontrol}.get(
        command
    ):
        try:
            printed = action(conf, argv)
        except Failure as failure:
            sys.exit(f"{command}: error: {failure}")
        print(printed, end="\n" * bool(printed))
    else:
        sys.exit(f"{command}: error: the fake Slurm has no such command")


if __name__ == "__main__":
    main(*sys.argv[1:])
