"""What NFS does to renames, writes and missing files, injected into the calls that it would affect."""

import errno
import os

import pytest

from hpcflow.head.journal_writer import JournalWriter
from hpcflow.instance import journal, markers, timing
from hpcflow.instance.files import await_file, claim_by_rename
from hpcflow.instance.manifest import create_instance
from hpcflow.runner.loop import MarkerLog
from hpcflow.site.model import Site
from hpcflow.state.loading import START
from hpcflow.state.run_state import RunState


@pytest.mark.parametrize("error", [errno.ENOENT, errno.EIO])
def test_a_claim_counts_though_its_rename_reports_failure(tmp_path, monkeypatch, error):
    """The server renames, its reply is lost, and the repeated request finds no such file."""
    rename = os.rename

    def rename_and_fail(source, target):
        rename(source, target)
        raise OSError(error, os.strerror(error))

    monkeypatch.setattr(os, "rename", rename_and_fail)
    (tmp_path / "parcel").write_bytes(b"tasks")
    assert claim_by_rename(f"{tmp_path}/parcel", "first") == b"tasks"
    assert claim_by_rename(f"{tmp_path}/parcel", "second") is None


def test_a_file_that_is_remembered_as_missing_is_found(tmp_path, monkeypatch):
    """A client goes on saying "not found" until the folder is read again."""
    (path := tmp_path / "result").write_text("whole")
    missing, real_open, listdir = {str(path)}, os.open, os.listdir
    monkeypatch.setattr(os, "open", lambda name, *rest: real_open("" if name in missing else name, *rest))
    monkeypatch.setattr(
        os, "listdir", lambda folder: (folder == str(tmp_path) and missing.clear()) or listdir(folder)
    )
    assert await_file(str(path), 5, seconds=1)


@pytest.fixture
def on_the_server(monkeypatch):
    """How much of a file other hosts see: a client sends its buffers only at a close or an fsync."""
    sent = {}

    def sending(call):
        def send(fd):
            status = os.fstat(fd)
            sent[status.st_ino] = status.st_size
            call(fd)

        return send

    monkeypatch.setattr(os, "close", sending(os.close))
    monkeypatch.setattr(os, "fsync", sending(os.fsync))
    return lambda path: sent.get(os.stat(path).st_ino, 0)


@pytest.mark.parametrize("sync_interval", [0, 1000])
def test_other_hosts_see_a_runners_markers_while_its_log_is_open(
    tmp_path, on_the_server, monkeypatch, sync_interval
):
    monkeypatch.setattr("hpcflow.instance.logs.SYNC_INTERVAL", sync_interval)
    path, budget = tmp_path / "log", timing.RateLimit(1)
    log = MarkerLog(str(path), budget, None)
    log.write([markers.Alive(0)], now=0)
    assert on_the_server(path) == path.stat().st_size > 0

    budget.spend(2, now=0)
    flush_at = log.write([markers.Alive(0)], now=0)
    assert on_the_server(path) < path.stat().st_size, "the budget is spent"
    log.write([], now=flush_at)
    assert on_the_server(path) == path.stat().st_size


def test_other_hosts_see_a_heads_journal_while_it_is_open(tmp_path, on_the_server):
    layout = create_instance(str(tmp_path / "run"))
    JournalWriter(layout, RunState(), 1, START, journal.RunSettings(site=Site())).write([journal.Heartbeat()])
    assert on_the_server(f"{layout.heads}/1.log") == os.path.getsize(f"{layout.heads}/1.log")
