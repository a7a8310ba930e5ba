import json

import pytest

from packages import QUICK
from support import wait_until

# Every Python process of these tests notes, and is denied, any socket that is not on loopback.
GUARD = """
    import socket, sys

    def guard(event, arguments):
        if event in ("socket.connect", "socket.bind") and arguments[0].family != socket.AF_UNIX:
            host = arguments[1][0]
            if not (host.startswith("127.") or host in ("localhost", "::1", socket.gethostname())):
                with open({notes!r}, "a") as notes:
                    print(event, host, sys.argv, file=notes)
                raise OSError("not on loopback")

    sys.addaudithook(guard)
"""


@pytest.fixture
def user(user):
    """A user of a LocalCluster. `user.site(...)` gives them a site file."""
    notes = user.write("sockets", "")
    user.env["PYTHONPATH"] = str(user.write("guard/sitecustomize.py", GUARD.format(notes=str(notes))).parent)
    user.options = ["--backend", "dask"]

    def site(dask, **keys):
        text = json.dumps({"backend": "dask", "timing": {"grace": QUICK["grace"]}, "dask": dask, **keys})
        user.options = ["--site", user.write("dask.yaml", text)]

    def manager():
        """The folder and the process of the one manager."""
        [file] = wait_until(lambda: list(user.instance.glob(".hpcflow/jobs/dask-*/process")))
        return file.parent, int(file.read_text().partition(".")[0])

    user.site, user.manager = site, manager
    yield user
    assert notes.read_text() == ""
