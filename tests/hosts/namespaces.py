"""Hosts made of Linux namespaces, on a bridge that has no route to any other network."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path
from shlex import join

import psutil

CLONE_NEWNS, CLONE_NEWNET = 0x20000, 0x40000000
SUBNET, BRIDGE = "10.77.0", "hosts"
USER_ID = 10001
NAMESPACES = "--net", "--mount", "--pid", "--uts", "--ipc"


def run_command(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def enter_private_namespaces():
    """Moves this thread, with the threads and processes that it starts later, to a new network
    that has only loopback and the bridge. Raises OSError without the privilege to do so."""
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    run_command("mount", "--make-rprivate", "/")
    run_command("ip", "link", "set", "lo", "up")
    run_command("ip", "link", "add", BRIDGE, "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run_command("ip", "address", "add", f"{SUBNET}.1/24", "dev", BRIDGE)


def _list_software_directories(*others):
    """What a container's image would hold: the system, Python, and its packages."""
    system = "/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/alternatives", "/etc/ld.so.cache"
    paths = {*system, sys.base_prefix, sys.prefix, *filter(None, sys.path), *map(str, others)}
    paths = {Path(path) for path in paths if Path(path).exists()}
    paths |= {path.resolve() for path in paths}
    return sorted(path for path in paths if not paths.intersection(path.parents))


class Host:
    """Its root file system is new at each boot, and holds only `files`, the software (read-only)
    and `volumes`, which map a mount point to a directory outside."""

    def __init__(self, name, number, directory, software, files, volumes, shm_bytes):
        self.name, self.number, self.directory = name, number, directory
        self.software = _list_software_directories(*software)
        self.files, self.volumes, self.shm_bytes = files, volumes, shm_bytes
        self.link, self.boot_count, self.process = f"host{number}", 0, None

    def get_path(self, path):
        """Where this process finds the host's `path`, unless it is in a volume."""
        return self.directory / f"root-{self.boot_count}" / str(path).lstrip("/")

    def _build_boot_script(self):
        def mount(source, target, *options):
            point = self.get_path(target)
            point.parent.mkdir(parents=True, exist_ok=True)
            point.touch() if Path(source).is_file() else point.mkdir(exist_ok=True)
            return ["mount", *options, str(source), str(point)]

        commands = [
            ["hostname", self.name],
            mount(self.get_path("/"), "/", "--bind"),
            *(mount(path, path, "--bind", "--read-only") for path in self.software),
            *(mount(source, target, "--bind") for target, source in self.volumes.items()),
            mount("/dev", "/dev", "--rbind"),
            mount("shm", "/dev/shm", "-t", "tmpfs", "-o", f"size={self.shm_bytes}"),
            mount("proc", "/proc", "-t", "proc"),
            mount("sysfs", "/sys", "-t", "sysfs", "--read-only"),
            ["cd", str(self.get_path("/"))],
            ["pivot_root", ".", "."],
            ["umount", "--lazy", "."],
            ["echo", "booted"],
        ]
        # The shell is process 1, and reaps orphans. It ends when this process closes the pipe.
        return "\n".join([*map(join, commands), "cat", "exit"])

    def boot(self):
        self.boot_count += 1
        self.get_path("/tmp").mkdir(parents=True)
        for path, text in self.files.items():
            self.get_path(path).parent.mkdir(parents=True, exist_ok=True)
            self.get_path(path).write_text(text)
            self.get_path(path).chmod(0o755 if text.startswith("#!") else 0o644)
        unshare = "unshare", *NAMESPACES, "--fork", "--kill-child", "bash", "-ec"
        self.process = subprocess.Popen(
            [*unshare, self._build_boot_script()], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        assert self.process.stdout.readline() == b"booted\n"
        [self.init] = psutil.Process(self.process.pid).children()
        peer = f"name eth0 address 02:00:00:00:00:{self.number:02x} netns {self.init.pid}"
        run_command(*f"ip link add {self.link} master {BRIDGE} up type veth peer {peer}".split())
        for arguments in (
            "link set lo up",
            f"address add {SUBNET}.{self.number}/24 dev eth0",
            "link set eth0 up",
        ):
            run_command("nsenter", f"--target={self.init.pid}", "--net", "ip", *arguments.split())

    def build_prefix(self):
        """Runs the command that follows on this host, as a user without capabilities."""
        user = f"--map-user={USER_ID}", f"--map-group={USER_ID}"
        return ["nsenter", f"--target={self.init.pid}", *NAMESPACES, "unshare", *user]

    def cut_link(self):
        """Packets are dropped, and neither side is notified."""
        run_command("ip", "link", "set", self.link, "nomaster")

    def restore_link(self):
        run_command("ip", "link", "set", self.link, "master", BRIDGE)

    def crash(self):
        """As in a power failure, no connection is closed."""
        if self.process and self.process.poll() is None:
            run_command("ip", "link", "delete", self.link)
            # Not waited for: it only ends once this process has reaped the orphans of `nsenter`.
            self.init.kill()
            with self.process:
                self.process.kill()
