"""Commands that run while a test observes their writes and blocks them at chosen points."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import namedtuple
from contextlib import suppress
from pathlib import Path

import psutil
from upath import UPath

from drpipe.cache.crops import CropCache
from drpipe.cache.keypoints import KeypointCache
from drpipe.recipes.schema import CROP_SIZE

TIMEOUT_SECONDS = 400  # only a hang lasts this long
# The driver writes this store, which is under features/ too.
KEYPOINT_STORE = KeypointCache(CropCache(UPath(), CROP_SIZE)).store.directory.name
CROPS, FEATURES = r"/crops/.*\.json", rf"/features/(?!{KEYPOINT_STORE}).*\.json"
TRIAL, TRIAL_RECORD = r"/searches/.*\.artifact", r"/searches/.*\.json"
NETWORK, MANIFEST = r"/networks/.*\.(checkpoint|artifact)", r"/manifests/"
WORKER_STAGES = CROPS, NETWORK, FEATURES, TRIAL
BUCKET, RECIPE = "s3://drpipe", Path(__file__).with_name("recipe.yaml")
DATA_URL = f"{BUCKET}/photographs"
Write = namedtuple("Write", "writer pid path")


def wait_until(condition, description, assert_running=lambda: None):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert_running()
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.1)
    return value


def _read_writes(file):
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [Write(writer, int(pid), path) for writer, pid, path in (x.split(" ", 2) for x in lines)]


class Spy:
    def __init__(self, directory):
        self.directory = directory
        self.reset()

    def build_variables(self, name):
        """Also fixes the thread count and the precision, which affect rounding."""
        return {
            "PYTHONPATH": str(Path(__file__).with_name("spy")),
            "SPY_DIRECTORY": str(self.directory),
            "SPY_NAME": name,
            "OMP_NUM_THREADS": "1",
            "DRPIPE_PRECISION": "float32",
        }

    def build_environment(self, name):
        """Without the developer's cluster settings, proxies and credentials."""
        excluded = r"(?i)(DRPIPE|PREFECT|DASK|RAY|AWS|FSSPEC)_|.*_proxy$"
        return {key: value for key, value in os.environ.items() if not re.match(excluded, key)} | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            **self.build_variables(name),
            "DO_NOT_TRACK": "1",
            "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        }

    def reset(self):
        """Also releases every blocked writer."""
        (self.directory / "writes").write_text("")
        for file in self.directory.iterdir():
            if file.name != "writes":
                file.unlink(missing_ok=True)

    def list_writes(self, pattern):
        return [w for w in _read_writes(self.directory / "writes") if re.search(pattern, w.path)]

    def list_writers(self, pattern):
        return {write.writer for write in self.list_writes(pattern)}

    def set_trap(self, pattern, after=0):
        """Blocks the next writer of a path that matches `pattern`, after `after` such writes."""
        return Trap(Path(tempfile.mkstemp(dir=self.directory)[1]), pattern, after)

    def block_each_stage(self, run, patterns):
        """Yields a trap that has caught a writer of `run`, for each pattern in turn. The next one
        is only set then, since planning also writes a network."""
        traps = map(self.set_trap, patterns)
        next_trap = next(traps)
        while trap := next_trap:
            run.wait_for_trap(trap)
            next_trap = next(traps, None)
            yield trap


class Trap:
    def __init__(self, file, pattern, after):
        self.file, self.pattern = file, pattern
        file.write_text(json.dumps({"pattern": pattern, "after": after}))
        file.rename(file.with_suffix(".trap"))

    def get_caught_write(self):
        return next(iter(_read_writes(self.file.with_suffix(".caught"))), None)

    def release(self):
        self.file.with_suffix(".held").unlink()


class Command:
    """`drpipe ... --json`, running. `prefix` and `root` are those of another host."""

    def __init__(self, directory, env, *arguments, prefix=(), root=Path("/")):
        self.root = root
        directory = Path(tempfile.mkdtemp(prefix="command", dir=directory))
        self.output, self.errors = directory / "output", directory / "errors"
        with self.output.open("w") as output, self.errors.open("w") as errors:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "drpipe", *map(str, arguments), "--json"],
                env=env,
                cwd=directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=errors,
            )

    def _read_diagnostics(self):
        text = self.errors.read_text()
        logs = [self.root / path for path in re.findall(r"The run's log: /(.*)", text)]
        return "\n".join([text, self.output.read_text(), *(f.read_text()[-6000:] for f in logs)])

    def kill(self):
        """The command and the flow's process at once, so that neither can clean up."""
        if not self.has_ended():
            parent = psutil.Process(self.process.pid)
            for process in [*parent.children(recursive=True), parent]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()

    def has_ended(self):
        return self.process.poll() is not None

    def assert_running(self):
        assert not self.has_ended(), f"ended early:\n{self._read_diagnostics()}"

    def wait_until(self, condition, description):
        return wait_until(condition, description, self.assert_running)

    def wait_for_trap(self, trap):
        return self.wait_until(trap.get_caught_write, trap.pattern)

    def wait_for_result(self, code=0):
        assert self.process.wait(TIMEOUT_SECONDS) == code, self._read_diagnostics()
        assert "Traceback" not in self.errors.read_text()
        return json.loads(self.output.read_text())
