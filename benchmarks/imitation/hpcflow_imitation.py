"""A backend whose jobs are all imitated by one process. They use the real files, but run no task."""

import heapq
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import msgspec

from hpcflow import backend
from hpcflow.backend import Listed, Queue
from hpcflow.instance import markers, messages, timing
from hpcflow.instance.files import claim_by_rename
from hpcflow.instance.layout import Layout
from hpcflow.instance.logs import LogWriter, read_whole_lines

TASK_SECONDS = 0.02
LEFT = Path(os.environ["IMITATION_QUEUE"])  # the jobs that have ended


class Backend(backend.Backend):
    processes = ()

    def submit(self, array):
        root, token = array.command[-2:]
        self.processes += (
            subprocess.Popen([sys.executable, __file__, root, token, str(array.count)], env=array.env),
        )
        return [f"{token}_{index}" for index in range(array.count)]

    def poll(self, prefix, known):
        left = set(LEFT.read_text().split())
        return Queue({key: Listed(job, "running") for key, job in known.items() if job not in left})

    def cancel(self, ids, pending_only=False):
        if not pending_only:
            for process in self.processes:
                process.terminate()


def runner(layout, token, index, config, left):
    """Yields the seconds that it waits. It paces its file operations as the real runner does."""
    name, job = f"{token}.{index}.0", f"{token}_{index}"
    rate_limit = timing.RateLimit(timing.runner_rate(config.pace))
    yield index / 100  # a scheduler starts about this many jobs a second
    os.close(os.open(f"{layout.inboxes}/{name}", os.O_CREAT))
    log = LogWriter(f"{layout.runners}/{name}")
    log.append([markers.Hello(token, index, job, f"node{index}", time.time())])
    try:
        yield from work(layout, name, log, rate_limit)
    finally:
        log.append([markers.Leaving("told", time.time())])
        log.close()
        print(job, file=left, flush=True)


def work(layout, name, log, rate_limit):
    now = time.monotonic
    news_at = now()
    while True:
        rate_limit.spend(2 * timing.READ, now())
        inbox = messages.MESSAGES.decode_lines(read_whole_lines(f"{layout.inboxes}/{name}", 0))
        if any(isinstance(message, messages.Leave | messages.Stop) for message in inbox):
            break
        offers = [file for file in os.listdir(layout.parcels) if "." not in file]
        for parcel in sorted(offers, key=lambda file: hash((name, file))):
            rate_limit.spend(1 + timing.READ, now())
            if data := claim_by_rename(f"{layout.parcels}/{parcel}", name):
                log.append([markers.Claimed(parcel)])
                items = messages.PARCELS.decode(data).items
                for start in range(0, len(items), 200):
                    batch = items[start : start + 200]
                    yield TASK_SECONDS * len(batch)
                    log.append(
                        [markers.Finished(item.task, round(time.time(), 3), TASK_SECONDS) for item in batch]
                    )
                    rate_limit.spend(1, now())
                news_at = now()
                break
        else:
            yield max(timing.pause_after(now() - news_at), rate_limit.free_at - now())


def main(root, token, count):
    layout, numbers = Layout(root), itertools.count()
    with open(f"{layout.jobs}/{token}.json", "rb") as file:
        config = msgspec.json.decode(file.read(), type=messages.RunnerConfig)
    with LEFT.open("a") as left:
        due = [(0, next(numbers), runner(layout, token, index, config, left)) for index in range(int(count))]
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        while due:
            if signal.sigtimedwait([signal.SIGTERM], max(0, due[0][0] - time.monotonic())):
                for _, _, life in due:
                    life.close()
                return
            _, _, life = heapq.heappop(due)
            if (pause := next(life, None)) is not None:
                heapq.heappush(due, (time.monotonic() + pause, next(numbers), life))


if __name__ == "__main__":
    main(*sys.argv[1:])
