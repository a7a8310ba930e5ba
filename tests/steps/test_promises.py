"""Most of these assert inside the workflow, so that a mistake fails the run."""


def test_a_promise_acts_as_its_value(flow):
    done = flow.run("""
        import copy, json, math, pickle, types
        import numpy as np

        class Main(Step):
            def execute(self):
                count = iter(range(100))
                def p(x):
                    return Echo(next(count), x=x).y
                assert p(7) + p(2) == 9 and 10 - p(3) == 7 and p(2) ** p(3) == 8 and 2 ** p(3) == 8
                assert divmod(9, p(2)) == (4, 1) and -p(1) == -1 and p(6) & 3 == 2 and 1 < p(2) <= p(2)
                assert f"{p(1.5):.2f} {p('a')!r} {p(3)}" == "1.50 'a' 3" and "a" + p("b") == "ab"
                assert [10, 20][p(1)] == 20 and list(range(p(2))) == [0, 1] and {3: "x"}[p(3)] == "x"
                assert len(p([1])) == 1 and 1 in p([1])
                assert list(zip(p("ab"), p([1, 2]))) == [("a", 1), ("b", 2)]
                assert not p(0) and int(p("3")) == 3 and float(p(1)) == 1 and round(p(1.26), 1) == 1.3
                assert math.floor(p(1.5)) == 1 and sum([p(1), p(2)]) == 3 and p([1, 2, 3])[p(1):] == [2, 3]
                assert isinstance(p(1), int) and not isinstance(p(1), str) and os.fspath(p("f")) == "f"
                assert p(lambda x, self: x + self)(1, self=2) == 3 and p("a b").split() == ["a", "b"]
                assert (np.array([p(1), p(2)]) + p(np.ones(2))).tolist() == [2, 3]
                assert copy.deepcopy(p([1])) == pickle.loads(pickle.dumps(p([1]))) == [1]
                assert wait(p(None)) is None and json.dumps(wait({"a": [p(1)]})) == '{"a": [1]}'
                assert type(wait(types.SimpleNamespace(a=p(1))).a) is int

                child = Echo(x=types.SimpleNamespace(items=[1]))
                child.y.items.append(2)
                child.y.extra = 3
                assert (child.y.items, child.y.extra) == ([1, 2], 3)
                assert Echo("again", x=child.y).y.items == [1, 2]
                print("all held")
    """)
    assert "all held" in done.stdout


def test_a_promise_of_a_file_acts_as_a_path(flow):
    done = flow.run(
        """
        import pathlib, shutil, subprocess

        class Write(Step):
            file = Output(File)
            text = Output(str)
            def execute(self):
                (self.folder_ / "f").write_text("abc")
                self.file, self.text = self.folder_ / "f", str(self.folder_ / "f")
                raise RuntimeError("outputs assigned before a failure stay valid")

        class Main(Step):
            def execute(self):
                written = Write()
                for path in (written.file, written.text):
                    assert os.path.getsize(path) == 3 and pathlib.Path(path).name == "f"
                    assert open(path).read() == open(shutil.copy(path, "copy")).read() == "abc"
                    assert subprocess.check_output(["cat", path]) == b"abc"
                print("all held")
    """,
        expect=1,
    )
    assert "all held" in done.stdout


def test_passing_promises_does_not_wait(anywhere, flow):
    done = flow.run("""
        class Box:
            def __init__(self, item):
                self.item = item

        class Late(Step):
            y = Output(int)
            def execute(self):
                until("go")
                self.y = 5

        class Open(Step):
            x = Input(dict)
            y = Output(list)
            def execute(self):
                self.y = [type(item).__name__ for item in (self.x["a"][0][0], self.x["b"].item, self.x["c"])]

        class Main(Step):
            passed = Output(List[int])
            def execute(self):
                late = Late().y
                opened = Open(x={"a": [(late,)], "b": Box(late), "c": late})
                self.passed = [late]
                open("go", "w").close()
                print(opened.y, self.passed[0] + 1)
    """)
    assert "['int', 'int', 'int'] 6" in done.stdout


def test_an_output_is_usable_while_its_step_still_runs(flow):
    flow.run(
        """
        class Early(Step):
            y = Output(int)
            def execute(self):
                self.y = 1
                until("read")

        class Main(Step):
            def execute(self):
                assert Echo(x=Early().y).y == 1
                open("read", "w").close()
        """,
        "-j",
        "2",
    )


def test_inputs_and_outputs_are_copies(flow):
    flow.run("""
        import numpy as np

        class Spoil(Step):
            items = Input(list, default=[0])
            array = Input(np.ndarray)
            y = Output(list)
            def execute(self):
                self.items.append(int(self.array[7]))
                self.array[7] = -1
                self.y = self.items
                self.items.append("late")
                assert "late" not in self.y

        class Main(Step):
            def execute(self):
                items, array = [1], np.zeros(5_000_000)
                first = Spoil("a", items=items, array=array)
                items.append(2)
                array[7] = 9
                others = [Spoil(name, array=array).y for name in "bc"]
                assert (first.y, others) == ([1, 0], [[0, 9], [0, 9]])
                assert items == [1, 2] and array[7] == 9
    """)


def test_a_large_array_is_stored_once(flow, user):
    flow.run("""
        import numpy as np

        class Read(Step):
            job = Input(dict)
            y = Output(float)
            def execute(self):
                self.y = self.job["array"][self.job["at"]]

        class Main(Step):
            def execute(self):
                array = np.arange(1_000_000.0)
                promised = Echo(x=array).y
                reads = [Read(i, job={"at": i, "array": array if i % 2 else promised}).y for i in range(20)]
                assert sum(reads) == 190
    """)
    assert sum(path.stat().st_size for path in user.instance.rglob("*") if path.is_file()) < 9_000_000


def test_deep_nesting_on_one_slot(flow):
    done = flow.run(
        """
        class Waits(Step):
            depth = Input(int)
            y = Output(int)
            def execute(self):
                self.y = 1 + Waits(depth=self.depth - 1).y if self.depth else 0

        class Forwards(Step):
            depth = Input(int)
            y = Output(str)
            def execute(self):
                self.y = Forwards("f", depth=self.depth - 1).y if self.depth else "bottom"

        class Main(Step):
            def execute(self):
                print(Waits(depth=40).y, Forwards(depth=1100).y)
        """,
        "-j",
        "1",
    )
    assert "40 bottom" in done.stdout


def test_a_wait_that_cannot_end_is_an_error(flow):
    done = flow.run(
        """
        class Loop(Step):
            y = Output(int)
            def execute(self):
                self.y = 1
                wait(Echo(x=1))
                wait(self)

        class Main(Step):
            def execute(self):
                wait(Loop())
        """,
        expect=1,
    )
    assert "main.Loop" in done.stderr


def test_threads_can_create_and_wait(flow):
    done = flow.run("""
        from concurrent.futures import ThreadPoolExecutor

        class Main(Step):
            def execute(self):
                with ThreadPoolExecutor(4) as pool:
                    print("total", sum(pool.map(lambda i: Echo(i, x=[i]).y[0], range(40))))
    """)
    assert "total 780" in done.stdout
