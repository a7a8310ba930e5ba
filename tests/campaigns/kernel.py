"""A real Jupyter kernel, which talks through files and opens no port to other hosts."""

import ast
import re
import shutil
import subprocess
import tempfile
import textwrap

from jupyter_client import KernelManager


class CellFailed(Exception):
    pass


class Kernel:
    def __init__(self, user):
        self._sockets = tempfile.mkdtemp(prefix="kernel-", dir="/tmp")  # they need a short path
        self._manager = KernelManager(
            transport="ipc", ip=f"{self._sockets}/k", connection_file=f"{self._sockets}/k.json"
        )
        env = {**user.env, "IPYTHONDIR": self._sockets}
        self._manager.start_kernel(cwd=user.folder, env=env, stdin=subprocess.DEVNULL)
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(timeout=120)

    def run(self, cell):
        """All that a cell shows, with its value last."""
        shown = []

        def note(message):
            content = message["content"]
            shown.append(content.get("text") or content.get("data", {}).get("text/plain", ""))

        reply = self._client.execute_interactive(textwrap.dedent(cell), output_hook=note, timeout=150)
        if (content := reply["content"])["status"] != "ok":
            raise CellFailed(f"{content['ename']}: {content['evalue']}")
        return re.sub(r"\x1b\[[\d;]*m", "", "".join(shown))

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").splitlines()[-1])

    def stop(self, now=False):
        """As Jupyter does it: with `now`, its whole process group is killed."""
        if self._manager.has_kernel:
            self._client.stop_channels()
            self._manager.shutdown_kernel(now=now)
            shutil.rmtree(self._sockets)
