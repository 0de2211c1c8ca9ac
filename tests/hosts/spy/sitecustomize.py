"""Python runs this in every process that the tests start. It logs each write to the workspace, and
blocks a writer at a trap, so that a test can inject a fault exactly there. See ../watching.py."""

import errno
import json
import os
import re
import sys
import time
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

DIRECTORY = Path(os.environ["SPY_DIRECTORY"])


def block_if_matching(trap, event):
    rule, log = json.loads(trap.read_text()), (DIRECTORY / "writes").read_text().splitlines()
    match_count = sum(bool(re.search(rule["pattern"], line.split(" ", 2)[-1])) for line in log)
    if not re.search(rule["pattern"], event.split(" ", 2)[-1]) or match_count < rule["after"]:
        return
    trap.rename(held := trap.with_suffix(".held"))  # only one writer can
    trap.with_suffix(".caught").write_text(event + "\n")
    while held.exists():
        time.sleep(0.05)


def wrap_write(write):
    def write_atomic(path, data, **options):
        event = f"{os.environ['SPY_NAME']} {os.getpid()} {path}"
        for trap in DIRECTORY.glob("*.trap"):
            with suppress(FileNotFoundError):
                block_if_matching(trap, event)
        if (DIRECTORY / "disk-full").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data, **options)
        with (DIRECTORY / "writes").open("a") as log:
            log.write(event + "\n")

    return write_atomic


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "drpipe.storage":
            return None
        spec = PathFinder.find_spec(name, path)
        load = spec.loader.exec_module

        def exec_module(module):
            load(module)
            module.write_atomic = wrap_write(module.write_atomic)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, Finder)
