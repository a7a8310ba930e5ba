"""Moving the head into the background."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from hpcflow.instance.layout import Layout
from hpcflow.util.errors import HpcflowError
from hpcflow.util.processes import print_to
from hpcflow.views.console import say, show, shown_path


def detach_from_terminal(layout: Layout) -> Callable[[], None] | None:
    """Fork. The child gets a function to call once it is the head. The parent awaits that call."""
    sys.stdout.flush()
    sys.stderr.flush()
    news, report = os.pipe()
    if os.fork():
        os.close(report)
        started = os.read(news, 1)
        os.close(news)
        if not started:
            raise HpcflowError(f"the head did not start. See {layout.console}")
        say(f"The run goes on in the background. Follow it with: hpcflow status {shown_path(layout.root)}")
        show(layout.root)
        return None
    os.close(news)
    os.setsid()
    print_to(layout.console)

    def tell_parent() -> None:
        os.write(report, b"!")
        os.close(report)

    return tell_parent
