"""What one task does stays with it, and a task that waits holds up nothing."""

import signal
import time

import pytest

from packages import alive, gate, held_tasks, notes, package, shell, steps, use_quick_site
from support import wait_until


def test_ctrl_c_reaches_a_program_in_a_process_group_of_its_own(user):
    line = """timeout 600 sh -c 'echo $$ >> "$INSTANCE_DIR/held"; exec sleep 600'; echo done"""
    head = user.start_submit(package(user, shell("A", line)))
    [pid] = held_tasks(user, 1)
    head.send_signal(signal.SIGINT)
    user.finish(head, expect=1)
    wait_until(lambda: not alive(pid))


@pytest.mark.parametrize("resources", ["", "signal='USR1'"])
def test_a_step_can_end_its_own_processes_after_a_command(user, resources):
    source = f"""
        import multiprocessing

        class Shell(Command):
            text = Output(File, path="t")
            command = "touch {{text}}"

        class Pooled(Step):
            resources = Resources({resources})
            after = Input(File)
            def execute(self):
                with multiprocessing.Pool(2) as pool:
                    next(pool.imap_unordered(time.sleep, [0.1, 600]))

        class Main(Step):
            def execute(self):
                Pooled(after=Shell().text)
    """
    user.submit(steps(user, source), "-j", 1)
    assert user.tasks()["main.Pooled"]["attempts"] == 1


def test_a_step_that_spoils_its_streams_and_umask_spoils_only_itself(user):
    source = """
        class Rude(Step):
            y = Output(int)
            def execute(self):
                os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
                os.close(2)
                self.y = os.umask(0)

        class Next(Step):
            x = Input(int)
            def execute(self):
                print("same umask:", os.umask(0) == self.x)

        class Main(Step):
            def execute(self):
                Next(x=Rude().y)
    """
    assert "same umask: True" in user.submit(steps(user, source), "-j", 1).stdout


def test_a_program_under_a_shell_saves_on_its_signal_and_goes_on_from_there(user):
    user.write(
        "train",
        """
        #!/bin/sh
        [ -e "$HPCFLOW_CHECKPOINT/saved" ] && exit
        trap 'sleep 0.3; mkdir -p "$HPCFLOW_CHECKPOINT"; touch "$HPCFLOW_CHECKPOINT/saved"; exit 1' USR1
        sleep 600
        """,
    )
    source = f"""
        class Train(Command):
            resources = Resources(time=4, signal="USR1", signal_before=2)
            command = "{user.folder}/train && test -e $HPCFLOW_CHECKPOINT/saved"

        class Main(Step):
            def execute(self):
                Train()
    """
    user.submit(steps(user, source))
    assert user.tasks()["main.Train"]["attempts"] == 2


def test_waiting_uses_none_of_a_parents_time(user):
    source = """
        class Child(Step):
            y = Output(int)
            def execute(self):
                time.sleep(3)
                self.y = 1

        class Parent(Step):
            resources = Resources(time=2)
            def execute(self):
                int(Child().y)

        class Main(Step):
            def execute(self):
                Parent()
    """
    user.submit(steps(user, source))
    assert user.tasks()["main.Parent"]["attempts"] == 1


def test_a_parent_goes_on_while_a_long_child_has_its_slot(user):
    source = """
        class Quick(Step):
            resources = Resources(local=True)
            y = Output(int)
            def execute(self):
                until("slow started")
                self.y = 1

        class Slow(Step):
            def execute(self):
                open("slow started", "w")
                until("never")

        class Parent(Step):
            def execute(self):
                slow = Slow()
                int(Quick().y)
                slow.cancel_()

        class Main(Step):
            def execute(self):
                Parent()
    """
    user.submit(steps(user, source), "-j", 1)
    assert user.tasks()["main.Parent.Slow"]["state"] == "cancelled"


def test_parents_that_wait_do_not_pile_up_beyond_the_memory(user):
    source = """
        class Child(Step):
            y = Output(int)
            def execute(self):
                self.y = 1

        class Parent(Step):
            resources = Resources(memory=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") * 2 // 3)
            def execute(self):
                note("in")
                int(Child(resources_=Resources(local=True)).y)
                note("out")

        class Main(Step):
            def execute(self):
                [Parent(f"p{i}") for i in range(5)]
    """
    user.submit(steps(user, source), "-j", 4)
    assert notes(user) == ["in", "out"] * 5


def test_deep_nesting_finishes_with_few_file_descriptors(user):
    source = """
        class Level(Step):
            n = Input(int)
            y = Output(int)
            def execute(self):
                self.y = self.n and Level(n=self.n - 1).y + 1

        class Main(Step):
            def execute(self):
                note(int(Level(n=40).y))
    """
    user.run("sh", "-c", f"ulimit -n 256; hpcflow submit {steps(user, source)} -j 2")
    assert notes(user) == ["40"]


def test_a_cap_holds_across_parents(user):
    source = """
        class Licensed(Step):
            max_running = 1
            def execute(self):
                note("in"), time.sleep(0.1), note("out")

        class Parent(Step):
            def execute(self):
                Licensed("a"), Licensed("b")

        class Main(Step):
            def execute(self):
                Parent(), Licensed("a"), Licensed("b")
    """
    user.submit(steps(user, source), "-j", 4)
    assert notes(user) == ["in", "out"] * 4


def test_a_head_that_was_paused_blames_no_runner(user, slurm):
    user.options, user.env = ["--backend", "slurm"], {**user.env, **slurm.env}
    use_quick_site(user, silence=5)
    head = user.start_submit(package(user, gate("A")))
    held_tasks(user, 1)
    wait_until(lambda: user.status()["tasks"] == {"running": 1})
    head.send_signal(signal.SIGSTOP)
    time.sleep(7)
    head.send_signal(signal.SIGCONT)
    time.sleep(2)
    user.write("run.instance/open", "")
    user.finish(head)
    assert user.tasks()["stage0.A"]["attempts"] == 1


def test_idle_runners_make_way_for_our_own_pending_jobs(user, start_cluster):
    """They would otherwise wait out their idle time, which here is longer than the test's."""
    user.options, user.env = ["--backend", "slurm"], {**user.env, **start_cluster(nodes=1).env}
    use_quick_site(user, idle=3600)
    wide = shell("Wide", "true", after="A", resources={"numberThreads": 2})
    user.submit(package(user, shell("A", "true"), wide, shell("B", "true", after="Wide")))
    assert user.status()["tasks"] == {"done": 3}
