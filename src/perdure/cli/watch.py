"""`perdure watch`"""

import argparse
from contextlib import suppress

from perdure.analysis import runs
from perdure.reporting.pages.live import Watcher
from perdure.storage.files import absolute
from perdure.system.errors import InputError, Interrupted, check_range
from perdure.system.processes import StopRequest

_USUAL_PORT = 8642


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("perdure watch", description="Serve the reports live, to this machine alone.")
    parser.add_argument("folder", metavar="DIR", type=absolute, help="a run, a sweep, or any folder above those")
    parser.add_argument("--port", type=int, help=f"unset, {_USUAL_PORT} if it is free, or else any; 0 for any")
    flags = parser.parse_args(arguments)
    check_range("--port", flags.port, at_least=0, at_most=65535)
    if flags.folder.exists():  # or else a sweep has yet to make it
        runs.find([flags.folder])
    server = None
    for port in [_USUAL_PORT, 0] if flags.port is None else [flags.port]:
        with suppress(OSError):
            server = server or Watcher(flags.folder, port)
    if server is None:
        raise InputError(f"Port {flags.port} is in use or not allowed. Choose another, or leave --port out.")
    server.timeout = 0.2
    with server, StopRequest().listening() as stop:
        print(f"Watching {flags.folder} at http://127.0.0.1:{server.server_port}/ (Ctrl-C stops it)", flush=True)
        while not stop.signum:
            server.handle_request()
    raise Interrupted(stop.signum)
