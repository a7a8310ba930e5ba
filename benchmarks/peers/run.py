#!/usr/bin/env python3
"""Time one tool on one workload and print the result as a JSON line (Linux only)."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import fcntl
import importlib
import json
import os
import re
import resource
import select
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

sys.dont_write_bytecode = True

import workloads  # noqa: E402
from workloads import Cell  # noqa: E402

HERE = Path(__file__).resolve().parent
HOME = Path(os.environ.get("HPCFLOW_PEERS_HOME", "~/.cache/hpcflow-peers")).expanduser().resolve()
TOOLS = sorted(path.stem.removeprefix("peer_") for path in HERE.glob("tools/peer_*.py"))
OUTPUT = Path("command.log")

LIBC = ctypes.CDLL(None, use_errno=True)
PR_SET_CHILD_SUBREAPER = 36
CLONE_NEWUTS, CLONE_NEWUSER, CLONE_NEWNET = 0x04000000, 0x10000000, 0x40000000
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


class Timing(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_rss_mb: float
    error: str | None


def load(tool: str) -> ModuleType:
    return importlib.import_module(f"tools.peer_{tool}")


def enter_private_network() -> None:
    """Move into a network namespace whose only address is loopback."""
    uid, gid = os.getuid(), os.getgid()
    if LIBC.unshare(CLONE_NEWUSER | CLONE_NEWNET | CLONE_NEWUTS):
        reason = os.strerror(ctypes.get_errno())
        sys.exit(f"this tool listens on every interface and needs a network namespace: {reason}")
    Path("/proc/self/setgroups").write_text("deny")
    Path("/proc/self/uid_map").write_text(f"{uid} {uid} 1")
    Path("/proc/self/gid_map").write_text(f"{gid} {gid} 1")
    socket.sethostname("localhost")
    with socket.socket() as sock:
        fcntl.ioctl(sock, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def proc_status(pid: int | str, field: str) -> int:
    """A number from /proc/PID/status, or 0 once the process is gone."""
    try:
        match = re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M)
    except OSError:
        return 0
    return int(match[1]) if match else 0


def reap_children() -> None:
    """Kill and wait for whatever the command left running, so that its CPU time counts."""
    me = os.getpid()
    while pids := [int(p) for p in os.listdir("/proc") if p.isdigit() and proc_status(p, "PPid") == me]:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def time_command(command: list[str], env: dict[str, str], timeout: float) -> Timing:
    """Run a command from cold start to exit, sampling its memory high-water mark."""
    LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # daemonised workers stay our children
    cpu_before, peak_kb = children_cpu_s(), 0
    with OUTPUT.open("w") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        exit_fd = os.pidfd_open(process.pid)
        exited, wall = False, 0.0
        while not exited and wall < timeout:
            peak_kb = max(peak_kb, proc_status(process.pid, "VmHWM"))
            interval = min(0.05, 0.001 + wall / 20)
            exited = bool(select.select([exit_fd], [], [], interval)[0])
            wall = time.perf_counter() - start
        os.close(exit_fd)
    finally:
        process.kill()
        status = process.wait()
        reap_children()
    error = "timeout" if not exited else f"exit status {status}" if status else None
    return Timing(wall, children_cpu_s() - cpu_before, peak_kb / 1024, error)


def count_inodes() -> int:
    return sum("__pycache__" not in path.parts for path in Path().rglob("*"))


def slurm_counters() -> Counter[str]:
    """The controller's running totals, less the requests that sdiag itself makes."""
    text = subprocess.check_output(["sdiag"], text=True)
    by_type = text.partition("by message type")[2].partition("by user")[0]
    rpcs = {name: int(n) for name, n in re.findall(r"(\w+)\s+\(\s*\d+\)\s+count:(\d+)", by_type)}
    return Counter(
        jobs=int(re.findall(r"Jobs submitted:\s+(\d+)", text)[0]),
        sbatch_calls=rpcs.get("REQUEST_SUBMIT_BATCH_JOB", 0),
        rpcs=sum(rpcs.values()) - rpcs.get("REQUEST_STATS_INFO", 0),
    )


def cancel_slurm_jobs() -> None:
    """Cancel the jobs that this run's folder still has in the queue, and see them leave."""
    for _ in range(60):
        queue = subprocess.check_output(["squeue", "--me", "-h", "-o", "%F %Z"], text=True)
        rows = (line.partition(" ") for line in queue.splitlines())
        ids = {job for job, _, folder in rows if Path(folder).is_relative_to(Path.cwd())}
        if not ids:
            return
        subprocess.run(["scancel", "--quiet", *ids], check=False)
        time.sleep(1)


def kill_slurm_strays() -> None:
    """Kill this run's job processes that outlived their job, as they can without cgroups."""
    folder = Path.cwd()
    marker = os.fsencode(f"SLURM_SUBMIT_DIR={folder}")
    for proc in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            in_folder = (proc / "cwd").readlink() == folder
            if in_folder and marker in (proc / "environ").read_bytes().split(b"\0"):
                os.kill(int(proc.name), signal.SIGKILL)


def measure(tool: str, cell: Cell, timeout: float) -> dict[str, object]:
    """Run one cell in the current, empty folder."""
    peer = load(tool)
    workloads.prepare(cell)
    shutil.copy(workloads.__file__, "workloads.py")
    shutil.copy(HERE / "tools" / f"peer_{tool}.py", "flow.py")
    scratch = Path("tmp").resolve()
    scratch.mkdir()
    OUTPUT.touch()
    env = {
        **os.environ,
        "PATH": f"{Path('bin').resolve()}:{HOME / tool / 'bin'}:{os.environ['PATH']}",
        "PYTHONPATH": os.getcwd(),
        "TMPDIR": str(scratch),
        "XDG_CACHE_HOME": str(scratch),
    }
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    command = peer.command(cell)
    if getattr(peer, "PRIVATE_NETWORK", False):
        enter_private_network()

    inodes_before = count_inodes()
    counters: Counter[str] = Counter()
    with contextlib.ExitStack() as cleanup:
        if cell.slurm:
            counters.subtract(slurm_counters())
            cleanup.callback(kill_slurm_strays)
            cleanup.callback(cancel_slurm_jobs)  # runs first
        timing = time_command(command, env, timeout)
        if cell.slurm:
            counters.update(slurm_counters())

    error = timing.error
    if not error:
        planned = peer.planned(OUTPUT.read_text()) if cell.workload == "plan" else 0
        if not workloads.verify(cell, list(Path().glob(peer.STDOUT)), planned):
            error = "wrong or missing output"
    return {
        "tool": tool,
        **cell._asdict(),
        "wall_s": round(timing.wall_s, 4),
        "cpu_s": round(timing.cpu_s, 3),
        "peak_rss_mb": round(timing.peak_rss_mb, 1),
        "files": count_inodes() - inodes_before,
        **counters,
        "ok": not error,
        **({"error": error} if error else {}),
    }


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="show the supported cells")
    parser.add_argument("--tool", choices=TOOLS)
    parser.add_argument("--workload", choices=workloads.ALL)
    parser.add_argument("-n", type=positive, default=1, help="workload size")
    parser.add_argument("--slurm", action="store_true", help="use the cluster $SLURM_CONF names")
    parser.add_argument("--slots", type=positive, default=2, help="tasks at once (default 2)")
    parser.add_argument("--timeout", type=float, default=600, help="seconds (default 600)")
    parser.add_argument("--workdir", type=Path, default=HOME / "runs", help="parent of run folders")
    parser.add_argument("--keep", action="store_true", help="keep the folder of a good run too")
    args = parser.parse_args()
    if args.list:
        return args
    if not (args.tool and args.workload):
        parser.error("give --tool and --workload, or --list")
    peer = load(args.tool)
    if args.workload not in (peer.SLURM if args.slurm else peer.LOCAL):
        parser.error("unsupported cell, see --list")
    if getattr(peer, "VENV", False) and not (HOME / args.tool / "bin" / "python").exists():
        parser.error(f"{args.tool} is not installed: run {HERE / 'setup'}")
    if args.slurm:
        if not Path(os.environ.get("SLURM_CONF", "")).is_file():
            parser.error("--slurm needs $SLURM_CONF to name a slurm.conf")
        os.environ["SLURM_CONF"] = os.path.abspath(os.environ["SLURM_CONF"])
    return args


def main() -> int:
    args = parse_args()
    if args.list:
        for tool in TOOLS:
            for where, supported in (("local", load(tool).LOCAL), ("slurm", load(tool).SLURM)):
                print(f"{tool:<11} {where}  {' '.join(supported) or '-'}")
        return 0

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # clean up as on Ctrl-C
    cell = Cell(args.workload, 1 if args.workload == "one" else args.n, args.slots, args.slurm)
    args.workdir.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"{args.tool}-", dir=args.workdir)).resolve()
    os.chdir(folder)
    result = measure(args.tool, cell, args.timeout)
    print(json.dumps(result), flush=True)
    if args.keep or not result["ok"]:
        print(f"kept {folder} (see {OUTPUT})", file=sys.stderr)
    else:
        shutil.rmtree(folder, ignore_errors=True)
    return 0 if result["ok"] else 1


if __name__ == "__main__":
    sys.exit(main())
