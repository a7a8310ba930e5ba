"""Runs that several tests look at, a terminal and a browser."""

import shlex
import shutil
import subprocess
import tempfile

import pytest

from cluster import require
from support import REPOSITORY, User, wait_until

EXAMPLES = REPOSITORY / "examples"
BROWSER_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


def fresh_user(tmp_path_factory):
    return User(tmp_path_factory.mktemp("views"))


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    user = fresh_user(tmp_path_factory)
    user.submit(EXAMPLES / "sum-numbers", "--set", "my_random_seed=42")
    return user


@pytest.fixture(scope="session")
def collatz(tmp_path_factory):
    user = fresh_user(tmp_path_factory)
    user.submit(EXAMPLES / "collatz" / "workflow.py")
    return user


@pytest.fixture(scope="session")
def failed(tmp_path_factory):
    """Of Work's 40 replicas, 30 fail in one way and 2 in another, each at both of its attempts."""
    user = fresh_user(tmp_path_factory)
    user.write(
        "flaky/bin/work.sh",
        r"""
        #!/bin/sh
        echo "attempt $HPCFLOW_ATTEMPT"
        if [ "$1" -lt 30 ]; then echo "$HPCFLOW_TASK: no convergence after $(($1 * 7)) cycles" >&2; exit 3; fi
        if [ "$1" -lt 32 ]; then printf '\033[31m<img src=x> is not a basis set\n' >&2; exit 3; fi
        """,
    )
    user.write(
        "flaky/conf/flowir_package.yaml",
        """
        components:
        - name: Work
          command: {executable: bin/work.sh, arguments: "%(replica)s"}
          workflowAttributes: {replicate: 40}
          resourceRequest: {memory: 1Gi}
        - name: After
          command: {executable: echo, arguments: "Work:output"}
          references: ["Work:output"]
        """,
    )
    user.ending = user.submit("flaky", "--keep-going", "--retries", "1", expect=1).stderr
    return user


@pytest.fixture(scope="session")
def odd_names(tmp_path_factory):
    """Steps whose names, outputs and errors look like markup and formulas."""
    user = fresh_user(tmp_path_factory)
    user.write(
        "odd.py",
        r"""
        from hpcflow import Automation, Input, Output, Step, gather

        class Echo(Step):
            text = Input(str)
            said = Output(str)
            number = Output(int)

            def execute(self):
                if self.text == "fail":
                    raise ValueError("</pre><script>document.title = 'changed'</script>")
                self.said, self.number = self.text, -5

        class Main(Step):
            def execute(self):
                texts = {'<b>bold</b> &amp; "x"': "=1+1", "back\\N\\": '@a,"b"\nc', "é 日本": "fail"}
                steps = {name: Echo(name, text=text) for name, text in texts.items()}
                print(gather({name: step.said for name, step in steps.items()}, allow_failed=1))

        if __name__ == "__main__":
            Automation(Main).run()
        """,
    )
    user.submit("odd.py")
    return user


@pytest.fixture(scope="session")
def many(tmp_path_factory):
    user = fresh_user(tmp_path_factory)
    user.write(
        "fan.py",
        """
        from hpcflow import Automation, Step

        class Child(Step):
            def execute(self):
                pass

        class Main(Step):
            def execute(self):
                for number in range(10_000):
                    Child(f"child{number}")

        if __name__ == "__main__":
            Automation(Main).run()
        """,
    )
    user.submit("fan.py")
    return user


@pytest.fixture
def gated(user):
    """A package whose three Work tasks each print a line, and another once the file `go` exists."""
    user.write(
        "gated/bin/work.sh",
        f"""
        #!/bin/sh
        echo before
        while [ ! -e {shlex.quote(str(user.folder))}/go ]; do sleep 0.05; done
        echo after
        """,
    )
    user.write(
        "gated/conf/flowir_package.yaml",
        """
        components:
        - name: Work
          command: {executable: bin/work.sh}
          workflowAttributes: {replicate: 3}
        - name: Last
          command: {executable: echo, arguments: "Work:output"}
          references: ["Work:output"]
          workflowAttributes: {aggregate: true}
        """,
    )
    yield user
    user.write("go", "")


class Terminal:
    """An 80-column tmux of its own."""

    def __init__(self, folder):
        self.socket = f"{folder}/tmux"

    def run(self, user, command):
        shell = f"{command}; echo exit=$?; read line"
        self._tmux("new", "-d", "-x", "80", "-y", "24", "sh", "-c", shell, cwd=user.folder, env=user.env)

    def text(self, colours=False):
        return self._tmux("capture-pane", "-p", "-S", "-100", *["-e"] * colours).stdout

    def showing(self, *parts):
        return wait_until(lambda: (text := self.text()) and all(part in text for part in parts) and text)

    def _tmux(self, *words, **options):
        argv = ["tmux", "-u", "-f", "/dev/null", "-S", self.socket, *words]
        return subprocess.run(argv, capture_output=True, text=True, **options)


@pytest.fixture
def terminal():
    require(shutil.which("tmux"), "the terminal views need the package tmux")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # a socket needs a short path
        terminal = Terminal(folder)
        yield terminal
        terminal._tmux("kill-server")


@pytest.fixture(scope="module")
def browser():
    require(shutil.which("chromium"), "the pages need the package chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS.split())


@pytest.fixture
def visit(browser):
    """Open a file. The test fails if the page logs anything or asks for anything else."""
    page, complaints = browser.new_page(offline=True), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)
    page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))

    def open_file(path):
        page.goto(path.as_uri())
        return page

    yield open_file
    page.close()
    assert complaints == []
