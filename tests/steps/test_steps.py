from support import wait_until


def test_names(flow, user):
    flow.run("""
        class Parent(Step):
            name = Input(str)
            def execute(self):
                Echo("b", x=[self.name, self.name_, self.full_name_])

        class Write(Step):
            def execute(self):
                (self.folder_ / "mine").touch()

        class Main(Step):
            def execute(self):
                Parent("a", name="given")
                Echo("a.b", x=1)
                Echo(name_="x.txt", x=2)
                for name in ("../up", "s 1|2", "s_1_2", "é" * 400, "new\\nline", "\\udcff"):
                    Write(name)
                try:
                    Echo("a", x=3)
                except ValueError as error:
                    assert "Step with name 'main.a' already exists." in str(error)
                else:
                    assert False
    """)
    tasks = user.tasks()
    assert tasks["main.a.b"]["output"] == {"y": ["given", "a", "main.a"]}
    assert tasks['main."a.b"']["output"] == {"y": 1}
    assert {"main.x.txt", "main.s 1|2"} < tasks.keys()
    assert len(list(user.instance.glob("steps/*/*/mine"))) == 6


def test_mistakes_are_raised_where_they_are_made(flow):
    done = flow.run("""
        import threading

        class Typed(Step):
            count = Input(int)
            def execute(self):
                pass

        class Main(Step):
            y = Output(List[int])
            def execute(self):
                child = Echo(x=1)
                for mistake in (
                    lambda: Typed(),
                    lambda: Typed(cuont=1),
                    lambda: Echo("lock", x=[threading.Lock()]),
                    lambda: Echo("lock", x=child),
                    lambda: self.y,
                    lambda: setattr(self, "y", [1, "2"]),
                    lambda: setattr(child, "y", 1),
                    lambda: (setattr(self, "y", [1]), setattr(self, "y", [2])),
                ):
                    try:
                        mistake()
                    except Exception as error:
                        print(type(error).__name__, error)
    """)
    assert done.stdout.splitlines()[:8] == [
        "TypeError Typed() is missing its required input 'count'.",
        "TypeError Typed() has no input 'cuont'. Did you mean 'count'?",
        "TypeError The input 'x' of step 'main.lock' cannot be sent: cannot pickle '_thread.lock' object.",
        "TypeError The input 'x' of step 'main.lock' cannot be sent: main.Echo is a step. "
        "Pass one of its outputs.",
        "AttributeError The output 'y' of step 'main' is read before it is assigned.",
        "TypeError The output 'y' of step 'main' must be List[int], but got str '2' at [1].",
        "AttributeError The output 'y' of step 'main.Echo' can be assigned only by that step.",
        "AttributeError The output 'y' of step 'main' is assigned twice. The first value may be in use.",
    ]  # fmt: skip


def test_each_failure_stays_alone(anywhere, flow):
    done = flow.run(
        """
        class Crash(Step):
            how = Input(str)
            def execute(self):
                exec(self.how)

        class Forgets(Step):
            maybe = Output(Optional[int])
            y = Output(int)
            def execute(self):
                pass

        class Main(Step):
            def execute(self):
                Crash("segfault", how="import ctypes; ctypes.string_at(0)")
                Crash("exit", how="os._exit(0)")
                Crash("typed", how=3)
                failed, forgetful = Fail(), Forgets()
                after = Echo("after", x=[failed.y])
                try:
                    print(after.y)
                except StepFailed as error:
                    print("blamed", error.step, wait(forgetful.maybe), Echo(x="alive").y)
        """,
        expect=1,
    )
    assert "blamed main.Fail None alive" in done.stdout
    assert "instantiated: 8\nSteps incomplete: 1\nSteps executed: 2\nSteps failed: 5\n---" in done.stdout
    assert "The input 'how' of step 'main.typed' must be str, but got int 3." in done.stderr
    assert "main.Forgets returned without assigning its output 'y'" in done.stderr
    assert f'File "{flow.path}", line 21, in execute' in done.stderr
    assert 'raise ArithmeticError("no good")' in done.stderr
    assert "hpcflow/steps" not in done.stderr


def test_a_step_leaves_nothing_for_the_next(flow, user):
    done = flow.run(
        """
        import io, logging

        class Messy(Step):
            before = Input(Optional[list])
            saw = Output(list)
            def execute(self):
                print("printed by", self.name_)
                logging.info("logged by %s", self.name_)
                self.saw = [os.getcwd(), os.environ.get("MESS"), "PATH" in os.environ]
                os.chdir("/")
                os.environ["MESS"] = "1"
                del os.environ["PATH"]
                sys.stdout.close()
                sys.stdout = io.StringIO()

        class Main(Step):
            def execute(self):
                saw = None
                for name in "abc":
                    saw = Messy(name, before=saw).saw
        """,
        "-j",
        "1",
    )
    assert user.tasks()["main.c"]["output"] == {"saw": [str(user.folder), None, True]}
    assert "printed by c" in done.stdout
    assert "logged by c" in done.stderr


def test_custom_types_enums_and_files(flow, user):
    done = flow.run("""
        import threading

        class Mode(Enum):
            fast = 1

        class Lane(Type):
            def __init__(self, reads):
                self.reads, self.lock = reads, threading.Lock()
            @classmethod
            def _serialize(cls, val):
                return {"reads": File._serialize(val.reads)}
            @classmethod
            def _deserialize(cls, val):
                return Lane(File._deserialize(val["reads"]))

        class Sample(Type):
            def __init__(self, lanes):
                self.lanes = lanes
            @classmethod
            def _serialize(cls, val):
                return List[Lane]._serialize(val.lanes)
            @classmethod
            def _deserialize(cls, val):
                return Sample(List[Lane]._deserialize(val))

        class Base(Step):
            mode = Input(Mode, default=Mode.fast)

        class Look(Base):
            samples = Input(Dict[str, Sample])
            files = Input(Optional[List[File]])
            def execute(self):
                os.chdir("/")
                print(self.mode, *(lane.reads for lane in self.samples["s"].lanes),
                      self.files[0].name, *self.files)

        class Main(Step):
            def execute(self):
                lanes = [Lane("a"), Echo(x=Lane("b")).y]
                Look(samples={"s": Sample(lanes)}, files=["c"])
    """)
    assert f"Mode.fast {user.folder}/a {user.folder}/b c {user.folder}/c" in done.stdout


def test_classes_that_cannot_be_imported(anywhere, user):
    user.write(
        "flow.py",
        """
        from dataclasses import dataclass
        from hpcflow import Automation, Input, List, Output, Step

        @dataclass
        class Point:
            x: int

        def scaler(factor):
            class Scale(Step):
                points = Input(List[Point])
                y = Output(Point)
                def execute(self):
                    self.y = Point(self.points[0].x * factor)
            return Scale

        if __name__ == "__main__":
            class Root(Step):
                def execute(self):
                    doubled = scaler(2)("a", points=[Point(1)]).y
                    print("got", scaler(5)("b", points=[doubled]).y == Point(10))
            Automation(Root).run()
        """,
    )
    assert "got True" in user.submit("flow.py").stdout


def test_steps_typed_into_an_interpreter(flow, user):
    flow.write("""
        class Main(Step):
            def execute(self):
                print("got", Echo(x=until.__name__).y)
    """)
    assert "got until" in user.run("python", "-c", flow.path.read_text(), "run").stdout


def test_edits_during_a_run_change_nothing(anywhere, flow, user):
    user.write("lib/late.py", "WORD = 'original'")
    user.write("configs/a.yaml", "word: original")
    flow.write("""
        class Late(Step):
            def execute(self):
                from lib.late import WORD
                print(WORD, self.config_.word, "original", os.path.basename(__file__))

        class Main(Step):
            def execute(self):
                note("started")
                until("edited")
                Late()
    """)
    process = flow.start()
    wait_until(flow.ledger)
    flow.edit("original", "edited")
    (user.folder / "lib/late.py").unlink()
    user.write("configs/a.yaml", "word: edited")
    user.write("edited", "")
    assert "original original original flow.py" in user.finish(process).stdout


def test_a_step_can_use_multiprocessing(anywhere, flow, user):
    flow.write("""
        import multiprocessing

        def cube(x):
            return x**3

        class Pool(Step):
            def execute(self):
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(pool.map(cube, [2, 3]))

        class Main(Step):
            def execute(self):
                Pool()
    """)
    assert "[8, 27]" in user.submit("flow.py").stdout


def test_waiters_name_the_step_that_failed_first(flow):
    done = flow.run(
        """
        class Level(Step):
            depth = Input(int)
            y = Output(int)
            def execute(self):
                self.y = 1 + (Level("l", depth=self.depth - 1) if self.depth else Fail()).y

        class Main(Step):
            def execute(self):
                try:
                    wait(Level("l", depth=2))
                except StepFailed as error:
                    print(error.step, "|", error)
        """,
        expect=1,
    )
    assert "main.l.l.l.Fail | main.l.l.l.Fail did not succeed: ArithmeticError: no good" in done.stdout


def test_workers_draw_different_random_numbers(flow):
    flow.run("""
        import numpy.random
        generator = numpy.random.default_rng()

        class Draw(Step):
            depth = Input(int)
            y = Output(list)
            def execute(self):
                mine = [generator.random(), numpy.random.random()]
                self.y = mine + (Draw(depth=self.depth - 1).y if self.depth else [])

        class Main(Step):
            def execute(self):
                assert len(set(Draw(depth=2).y)) == 6
    """)


def test_a_cap_on_one_class(flow):
    flow.run(
        """
        class Alone(Step):
            max_running = 1
            def execute(self):
                os.mkdir("lock")
                time.sleep(0.03)
                os.rmdir("lock")

        class Main(Step):
            def execute(self):
                for i in range(6):
                    Alone(i)
        """,
        "-j",
        "4",
    )


def test_resources_of_a_class_and_of_a_call(flow):
    done = flow.run(
        """
        class Slow(Step):
            resources = Resources(time="1h")
            seconds = Input(float)
            def execute(self):
                time.sleep(self.seconds)

        class Main(Step):
            def execute(self):
                Slow("roomy", seconds=0.3)
                Slow("tight", seconds=100, resources_=Resources(time=0.05))
        """,
        expect=1,
    )
    assert flow.states() == {"main": "done", "main.roomy": "done", "main.tight": "failed"}
    assert "out of time" in done.stderr


def test_the_first_step_to_fail_is_named_whatever_its_name(flow):
    done = flow.run(
        """
        class Waits(Step):
            y = Output(int)
            def execute(self):
                self.y = int(Fail("a did not succeed: b").y)

        class Main(Step):
            def execute(self):
                try:
                    wait(Waits().y)
                except StepFailed as error:
                    print(f"<{error.step}>")
        """,
        expect=1,
    )
    assert "<main.Waits.a did not succeed: b>" in done.stdout
