"""A seeded world for the head's core: a scheduler, runners and a filesystem that all misbehave.

`python tests/simulation.py 10000` runs that many schedules.
"""

import heapq
import itertools
import random
import sys
from collections import Counter

import msgspec

from hpcflow.backend import Listed, Queue, Refused
from hpcflow.graph.model import REPLICA_MASK, Group, Need
from hpcflow.graph.outcomes import Outcome
from hpcflow.graph.resources import Resources
from hpcflow.graph.values import END, Value
from hpcflow.head import instructions as told
from hpcflow.head.context import HeadContext
from hpcflow.head.core import HeadCore
from hpcflow.instance import journal, markers, messages
from hpcflow.instance import timing as pacing
from hpcflow.instance.logs import decode_prefix, encode_lines
from hpcflow.instance.messages import ParcelName
from hpcflow.site.model import Limits, Site, Timing
from hpcflow.state.apply import apply
from hpcflow.state.run_state import RunState
from hpcflow.state.task_graph import DONE
from hpcflow.util.host import Machine
from hpcflow.util.units import NEVER

GRACE = 8  # the longest that a marker stays unseen is less than this
FAULTS = 4  # that may cost a task an attempt: within the budget for losses
PATIENCE = 20_000  # simulated seconds


def random_groups(rng, prefix, depth=0):
    """A random graph, and the children of those of its tasks that have any."""
    groups, children = [], {}
    for number in range(rng.randint(1, 5)):
        name = f"{prefix}g{number}-"
        grows = depth < 2 and rng.random() < 0.25
        replicas = None if grows else rng.choice([None, None, 0, 3, 3, 12])
        needs = tuple(
            Need(other.name, each=bool(replicas) and other.replicas == replicas and rng.random() < 0.8)
            for other in rng.sample(groups, min(len(groups), rng.randint(0, 2)))
        )
        resources = Resources(cpus=rng.choice([1, 1, 1, 2]), local=grows and rng.random() < 0.5)
        groups.append(
            Group(name, "", replicas=replicas, needs=needs, resources=resources, grows=grows, kind=name)
        )
        if grows:
            children[name], below = random_groups(rng, name, depth + 1)
            children.update(below)
    return groups, children


class Runner:
    """Follows the runner's protocol with one slot. `life` is a generator of the seconds that it waits."""

    def __init__(self, world, job):
        self.world, self.job, self.rng = world, job, world.rng
        self.name = f"{job.token}.{job.index}.{next(world.numbers)}"
        self.log, self.seen = b"", 0
        self.inbox, self.values = [], {}
        self.epoch = job.brief.epoch
        self.alive, self.leaving = True, False
        self.running = None
        self.wrote_at = 0
        world.runners[self.name] = self
        self.write(markers.Hello(job.token, job.index, job.id, f"node{self.rng.randint(1, 4)}", 0))
        self.advance(self.life())

    def advance(self, life):
        if self.alive and (pause := next(life, None)) is not None:
            self.world.later(pause, lambda: self.advance(life))

    def write(self, marker):
        self.log += encode_lines([marker])
        self.wrote_at = self.world.now
        size, lag = len(self.log), 0 if self.job.brief.shape.local else self.world.lag * self.rng.random()
        self.world.later(lag / 2, lambda: self.show(size - 3))  # a torn line, for a while
        self.world.later(lag, lambda: self.show(size))

    def show(self, size):
        self.seen = max(self.seen, size)
        self.world.unread[self.name] = None
        self.world.wake(0.01)

    def die(self, signalled):
        if self.alive:
            if signalled:
                if self.running is not None:
                    self.write(markers.Finished(self.running, 0, 1, Outcome("lost")))
                self.write(markers.Leaving("signal", 0))
            else:
                self.log += b'{"is":"finished","task":'
                self.world.later(0, lambda: self.show(len(self.log)))
            self.alive = False

    def heed(self):
        for message in self.inbox:
            if isinstance(message, messages.Stop):
                self.die(signalled=True)
            elif isinstance(message, messages.Adopted):
                self.epoch = max(self.epoch, message.epoch)
            elif isinstance(message, messages.Deliver) and message.task == self.running:
                self.values.update(message.values)
            self.leaving |= isinstance(message, messages.Leave)
        self.inbox.clear()
        if self.alive and self.world.now - self.wrote_at > 15:
            self.write(markers.Alive(0))
        return self.alive

    def life(self):
        world, idle = self.world, 0
        while self.heed() and not self.leaving and idle < 30:
            offers = [ParcelName.parse(name) for name in world.parcels if "." not in name]
            offers = [
                label for label in offers if label.pool == self.job.brief.pool and label.epoch >= self.epoch
            ]
            if not offers:
                idle += 1
                yield 1
                continue
            name, idle = str(self.rng.choice(offers)), 0
            parcel = world.parcels[f"{name}.{self.name}"] = world.parcels.pop(name)
            yield 0.01  # it may die before it says so
            self.write(markers.Claimed(name))
            for place, item in enumerate(parcel.items):
                done = yield from self.perform(parcel.groups[item.group], item)
                if not self.heed():
                    return
                if rest := [later.task for later in parcel.items[place + 1 :]]:  # noqa: SIM102
                    if not done or self.rng.random() < 0.1:
                        self.write(markers.Returned(rest))
                        break
        if self.alive:
            self.write(markers.Leaving("idle", 0))
            self.alive = False

    def perform(self, group, item):
        world, replica = self.world, item.task & REPLICA_MASK
        name = group.task_name(replica)
        assert name not in world.finished, f"{name} ran again"
        assert all(r.running != item.task for r in world.runners.values() if r.alive), (
            f"{name} runs twice at once"
        )
        for need in group.needs:
            producer = world.groups[need.producer]
            for index in [replica] if need.each else range(producer.count):
                assert producer.task_name(index) in world.finished, f"{name} started too early"
        self.running, self.values = item.task, {}
        self.write(markers.Started(item.task, 0))
        left = self.rng.choice([0.001, 0.001, 0.5, 6])
        while left > 0 and self.heed():
            yield min(left, 1)
            left -= 1
        if group.grows and self.alive and not (yield from self.parent(group, item.task)):
            return False
        if not self.heed():
            return False
        self.running = None
        if name in world.flaky:
            world.flaky.remove(name)
            self.write(markers.Finished(item.task, 0, 0.001, Outcome("error", 1)))
            return False
        world.finished.add(name)
        self.write(markers.Finished(item.task, 0, 0.001))
        return True

    def parent(self, group, task):
        children = self.world.children[group.name]
        keys = [(child.name, END) for child in children]
        self.write(markers.Created(task, children))
        self.write(markers.Watching(task, keys, 1))
        told_seen, waited = None, 0
        while self.heed() and (lacking := [key for key in keys if key not in self.values]):
            seen = max((value.order for value in self.values.values()), default=0)
            if seen != told_seen and waited > 2 * GRACE:  # by now the head has answered, or is gone
                self.write(markers.Blocked(task, lacking[:1], told_seen := seen, indefinite=False))
            if self.leaving or waited > 2 * GRACE + 2:
                self.write(markers.Blocked(task, lacking[:1], seen, indefinite=True))
                self.write(markers.Parked(task))
                self.running = None
                return False
            waited += 1
            yield 1
        assert not self.alive or all(isinstance(value, Value) for value in self.values.values())
        return self.alive


class Job:
    def __init__(self, world, token, index, brief):
        self.world, self.token, self.index, self.brief = world, token, index, brief
        self.id = f"job{next(world.numbers)}"
        self.runner, self.cancelled, self.disowned = None, False, False
        self.queue()

    def queue(self):
        self.runner = None
        self.world.later(0 if self.brief.shape.local else self.world.rng.expovariate(1 / 5), self.start)

    def start(self):
        if not self.cancelled and self.runner is None:
            self.runner = Runner(self.world, self)

    @property
    def listed(self):
        return not self.disowned and (self.runner.alive if self.runner else not self.cancelled)


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.now, self.events, self.numbers = 0.0, [], itertools.count()
        self.parcels, self.runners, self.jobs, self.unread = {}, {}, [], {}
        self.finished, self.faults = set(), Counter()
        self.lag = rng.choice([0, 0.1, GRACE * 0.6])
        self.unreliability = rng.choice([0, 0.05, 0.3])
        self.limit, self.array_size = rng.choice([2, 5, 100]), rng.choice([2, 100])
        top, self.children = random_groups(rng, "")
        self.groups = {g.name: g for g in itertools.chain(top, *self.children.values())}
        self.tasks = {g.task_name(i) for g in self.groups.values() for i in range(g.count)}
        self.flaky = {name for name in sorted(self.tasks) if rng.random() < 0.05}
        self.stated = rng.random() < 0.5
        limits = Limits(submitted_jobs=self.limit, array_size=self.array_size) if self.stated else Limits()
        site = Site(backend="simulated", limits=limits, timing=Timing(grace=GRACE, poll=20))
        self.settings = journal.RunSettings(site=site, slots=rng.choice([0, 0, 1, 3]), retries=1)
        self.journal = encode_lines([journal.HeadStarted("", 0, self.settings), journal.Defined(top)])
        self.snapshot = (msgspec.json.encode(RunState()), 0)
        self.core, self.epoch, self.wake_at = None, 0, NEVER
        self.crash_rate = rng.choice([0, 0.01, 0.05])
        for _ in range(rng.randint(0, FAULTS)):
            self.later(rng.uniform(0, 60), self.strike)
        self.start_head()

    def later(self, seconds, action):
        heapq.heappush(self.events, (self.now + seconds, next(self.numbers), action))

    def wake(self, seconds):
        if self.now + seconds < self.wake_at:
            self.wake_at = moment = self.now + seconds
            self.later(seconds, lambda: self.wake_at == moment and self.turn())

    def strike(self):
        jobs = [job for job in self.jobs if job.listed and job.runner]
        if not jobs:
            return
        job = self.rng.choice(jobs)
        kinds = ["kill", "signal"] + ["requeue", "zombie"] * (not job.brief.shape.local)
        self.faults[kind := self.rng.choice(kinds)] += 1
        if kind == "zombie":  # the scheduler gives up on it, yet it runs on
            job.disowned = True
            return
        job.runner.die(signalled=kind == "signal" or (kind == "requeue" and self.rng.random() < 0.5))
        if kind == "requeue":
            job.queue()

    def replay(self, state, offset):
        for record in journal.RECORDS.decode_lines(self.journal[offset:]):
            apply(state, record)
        return state

    def start_head(self):
        state = self.replay(msgspec.json.decode(self.snapshot[0], type=RunState), self.snapshot[1])
        self.epoch += 1
        desk = HeadContext(state, "hf-", self.epoch, Machine(1, 0, 0))
        desk.now = self.now
        self.core = HeadCore(desk)
        self.unread = dict.fromkeys(self.runners)
        self.wake(0)

    def crashes(self):
        if self.faults["head"] >= 8 or self.rng.random() >= self.crash_rate:
            return False
        self.faults["head"] += 1
        self.core = None
        self.later(self.rng.choice([0.1, 5, 100]), self.start_head)
        return True

    def read_logs(self):
        state, unread, self.unread = self.core.state, self.unread, {}
        for name in unread:
            if name not in state.departed:
                runner = self.runners[name]
                offset = state.runners[name].offset if name in state.runners else 0
                data = runner.log[offset : runner.seen]
                lines, length = decode_prefix(markers.MARKERS, data[: data.rfind(b"\n") + 1])
                if lines:
                    self.core.markers_read(journal.MarkersRead(name, offset + length, lines))

    def turn(self):
        self.wake_at = NEVER
        if not (core := self.core):
            return
        core.ctx.now = self.now
        self.read_logs()
        for _ in range(1000):
            records, instructions = core.decide()
            if records and self.crashes():
                self.journal += encode_lines(records[: self.rng.randint(0, len(records))])
                return
            self.journal += encode_lines(records)
            if self.rng.random() < 0.03:
                self.snapshot = (msgspec.json.encode(core.state), len(self.journal))
            if not instructions:
                self.wake(max(core.wake_at - self.now, pacing.QUICKEST_POLL))
                return
            for instruction in instructions:
                if self.crashes() or self.obey(instruction):
                    return
        raise AssertionError("the head spins")

    def obey(self, instruction):
        """True if the head has crashed."""
        core, fails = self.core, self.rng.random() < self.unreliability
        match instruction:
            case told.Publish(name, parcel):
                self.parcels[name] = messages.PARCELS.decode(msgspec.json.encode(parcel))
            case told.Withdraw(name) if name in self.parcels:
                self.parcels[f"{name}.head"] = self.parcels.pop(name)
                core.withdrawn(name)
            case told.Discard(name, runner):
                self.parcels.pop(f"{name}.{runner}", None)
            case told.Send(runner, message):
                self.runners[runner].inbox.append(message)
            case told.Audit():
                self.read_logs()
                core.audited(list(self.parcels))
            case told.Submit(token, brief, _):
                answer = self.submit(core.state.arrays[token], brief, fails and not brief.shape.local)
                if self.crashes():
                    return True
                core.submitted(token, answer)
            case told.Poll(local):
                self.faults["query"] += fails and not local
                jobs = [job for job in self.jobs if job.listed and job.brief.shape.local == local]
                queue = {(j.token, j.index): Listed(j.id, "running" if j.runner else "pending") for j in jobs}
                core.polled(local, None if fails and not local else Queue(queue))
            case told.Cancel(local, _, _) if fails and not local:
                core.cancel_failed()
            case told.Cancel(_, ids, pending_only):
                for job in self.jobs:
                    if job.id in ids and job.listed and not (pending_only and job.runner):
                        job.cancelled = True
                        if job.runner:
                            job.runner.die(signalled=True)
        return False

    def submit(self, array, brief, fails):
        queued = sum(job.listed and not job.brief.shape.local for job in self.jobs)
        if not brief.shape.local and array.count > self.array_size:
            assert not self.stated
            return Refused("array_size", "")
        if not brief.shape.local and queued + array.count > self.limit:
            assert not self.stated or self.faults["twin"], "a stated limit was passed"
            return Refused("limit", "")
        trouble = self.rng.choice(["busy", "unclear", "ghost", "twin"]) if fails else ""
        self.faults[trouble] += 1
        if trouble in ("busy", "unclear"):
            return Refused(trouble, "")
        jobs = [Job(self, array.token, index, brief) for index in range(array.count)]
        self.jobs += jobs
        if trouble == "twin":
            self.jobs += [Job(self, array.token, index, brief) for index in range(array.count)]
        return Refused("unclear", "") if trouble == "ghost" else [job.id for job in jobs]

    def run(self):
        while not (self.core and self.core.is_finished):
            self.now, _, action = heapq.heappop(self.events)
            assert self.now < PATIENCE, "the run does not end"
            action()
        state = self.core.state
        assert state.verdict() == "done", state.stopping or state.retry_states
        assert self.finished == self.tasks
        assert state.graph.counts[DONE] == len(self.tasks)
        assert not [job for job in self.jobs if job.listed] or self.unreliability
        assert self.replay(RunState(), 0).graph == state.graph, "the journal alone tells another story"
        return self.faults


def simulate(seeds):
    faults = Counter()
    for seed in seeds:
        try:
            faults += World(seed).run()
        except Exception as error:
            raise AssertionError(f"schedule {seed}: {error!r}") from error
    del faults[""]
    return faults


if __name__ == "__main__":
    print(f"{sys.argv[1]} schedules passed, with these faults: {dict(simulate(range(int(sys.argv[1]))))}")
