"""The services of infra/compose*.yaml on separate hosts. Unlike in Compose, each host has its own
copy of every volume, so they share only the network, and the directory of the spy."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from drpipe.engines.processes import kill_session

from . import deployment
from .namespaces import SUBNET, USER_ID, Host, run_command
from .watching import Command, wait_until

PLACEMENT = {
    "storage": ["s3"],
    "control": ["postgres", "prefect", "dask-scheduler", "ray-head"],
    "driver": ["create-bucket", "prefect-worker"],
    "worker-1": ["dask-worker", "ray-worker"],
    "worker-2": ["dask-worker", "ray-worker"],
    "worker-gpu": ["dask-gpu-worker", "ray-worker"],  # only its own test starts it
}
WORKERS = {"worker-1", "worker-2"}
PROGRAM_DIRECTORY = "/image/bin"
# For the services that have no health check.
READY_MESSAGES = {
    "dask-worker": "Registered to",
    "dask-gpu-worker": "Registered to",
    "ray-worker": "Ray runtime started",
    "prefect-worker": "Ray runtime started",
}
RESTART_LOOPS = {
    "unless-stopped": 'while :; do "$@"; sleep 1; done',
    "on-failure": 'until "$@"; do sleep 1; done',
}
# In place of the entry point of PostgreSQL's image, with its environment variables.
POSTGRES_SCRIPT = """
cd /var/lib/postgresql/data
initdb . -U "$POSTGRES_USER" --pwfile=<(echo "$POSTGRES_PASSWORD") -A scram-sha-256 --no-sync
echo 'host all all all scram-sha-256' >> pg_hba.conf
echo "CREATE DATABASE $POSTGRES_USER" | postgres --single -D . postgres
exec postgres -D . -h '*' -k '' -F
"""


class Service:
    def __init__(self, name, host, definition, environment):
        self.name, self.host, self.definition = name, host, definition
        self.environment = environment | definition.get("environment", {})
        self.command = [*(definition["entrypoint"] or []), *(definition["command"] or [])]
        if name == "postgres":
            self.command = ["bash", "-ec", POSTGRES_SCRIPT]
        self.log, self.process = host.directory / f"{name}.log", None

    def build_prefix(self):
        # Without this file, a Ray head queries cloud metadata addresses.
        assert self.host.get_path(f"{self.environment['HOME']}/ray_bootstrap_config.yaml").exists()
        return [*self.host.build_prefix(), "env", f"--chdir={deployment.IMAGE_DIRECTORY}"]

    def start(self):
        loop = "bash", "-c", RESTART_LOOPS[self.definition["restart"]], self.name
        with self.log.open("a") as log:
            self.log_offset = log.tell()
            self.process = subprocess.Popen(
                [*self.build_prefix(), *loop, *self.command],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def kill(self):
        if self.process:
            kill_session(self.process.pid)
            self.process.wait()
            self.process = None

    def read_log(self):
        return self.log.read_bytes()[self.log_offset :].decode(errors="replace")

    def is_ready(self):
        if not self.process:
            return False
        if self.definition["restart"] == "on-failure":
            return self.process.poll() == 0
        assert self.process.poll() is None, self.read_log()[-4000:]
        if healthcheck := self.definition.get("healthcheck"):
            command = [*self.build_prefix(), *healthcheck["test"][1:]]
            return not subprocess.run(command, env=self.environment, capture_output=True).returncode
        return READY_MESSAGES.get(self.name, "") in self.read_log()

    def list_process_titles(self):
        titles = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                titles += process.cmdline()[:1]
        return titles


class Cluster:
    def __init__(self, directory, spy, shared_directory):
        self.directory, self.spy = directory, spy
        self.infra = deployment.copy_infra(directory / "infra")
        self.definitions = deployment.read_services(self.infra)
        self.numbers = {name: number for number, name in enumerate(PLACEMENT, 2)}
        self.addresses = "127.0.0.1 localhost\n" + "".join(
            f"{SUBNET}.{self.numbers[host]} {host} {' '.join(names)}\n"
            for host, names in PLACEMENT.items()
        )
        (directory / "addresses").write_text(self.addresses)
        run_command("mount", "--bind", directory / "addresses", "/etc/hosts")  # in this namespace
        self.tools = {
            deployment.find_program(name).resolve().parent for name in ("weed", "postgres")
        }
        self.hosts = {name: self._create_host(name, shared_directory) for name in PLACEMENT}
        self.services = {
            (host, name): Service(
                name, self.hosts[host], self.definitions[name], self._build_environment(host, name)
            )
            for host, names in PLACEMENT.items()
            for name in names
        }
        self.driver = self.services["driver", "prefect-worker"]

    def _create_host(self, name, shared_directory):
        definitions = [self.definitions[service] for service in PLACEMENT[name]]
        files = deployment.read_image_files(PROGRAM_DIRECTORY) | {
            "/etc/hosts": self.addresses,
            "/etc/nsswitch.conf": "hosts: files\n",
            "/etc/passwd": f"drpipe:x:{USER_ID}:{USER_ID}::/home/drpipe:/bin/sh\n",
        }
        volumes = {path: path for path in (self.spy.directory, shared_directory)}
        for definition in definitions:
            for secret in definition.get("secrets", []):
                files[secret["target"]] = (self.infra / "secrets" / secret["source"]).read_text()
            for volume in definition.get("volumes", []):
                volumes[volume["target"]] = self.directory / name / "volumes" / volume["source"]
                volumes[volume["target"]].mkdir(parents=True, exist_ok=True)
        shm_bytes = max(int(definition.get("shm_size", 2**26)) for definition in definitions)
        software = [deployment.ROOT, *(directory.parent for directory in self.tools)]
        directory = self.directory / name
        return Host(name, self.numbers[name], directory, software, files, volumes, shm_bytes)

    def _build_environment(self, host, service):
        path = PROGRAM_DIRECTORY, Path(sys.executable).parent, *self.tools, "/usr/bin", "/bin"
        spy_variables = self.spy.build_variables(host)
        # A test can shadow a package's metadata in this directory.
        spy_variables["PYTHONPATH"] += f"{os.pathsep}/overrides/{service}"
        return (
            {"PATH": os.pathsep.join(map(str, path)), "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
            | deployment.IMAGE_ENVIRONMENT
            | spy_variables
        )

    def _are_dependencies_ready(self, service):
        names = service.definition.get("depends_on", {})
        return all(other.is_ready() for other in self.services.values() if other.name in names)

    def start_hosts(self, *names, wait=True):
        """Boots the hosts, and starts their services in the order of `depends_on`."""
        for name in names:
            self.hosts[name].boot()
        services = [service for (host, _), service in self.services.items() if host in names]

        def start_services():
            for service in services:
                if not service.process and self._are_dependencies_ready(service):
                    service.start()
            return all(service.process for service in services)

        wait_until(start_services, f"the dependencies of {names}")
        for service in services if wait else ():
            wait_until(service.is_ready, f"{service.name} on {service.host.name}")

    def stop_services(self, host):
        for name in PLACEMENT[host]:
            self.services[host, name].kill()

    def crash_host(self, name):
        self.hosts[name].crash()
        self.stop_services(name)

    def stop(self):
        for name in self.hosts:
            self.crash_host(name)
        run_command("umount", "/etc/hosts")

    def start_command(self, *arguments, **settings):
        """As `docker compose exec prefect-worker drpipe ...`."""
        environment = self.driver.environment | settings
        return Command(
            self.directory,
            environment,
            *arguments,
            prefix=self.driver.build_prefix(),
            root=self.driver.host.get_path("/"),
        )

    def post_to_prefect(self, path, **body):
        url, login = (
            self.driver.environment[f"PREFECT_API_{key}"] for key in ("URL", "AUTH_STRING")
        )
        options = {"auth": tuple(login.split(":")), "trust_env": False, "timeout": 120}
        response = httpx.post(f"{url}/{path}", json=body, **options).raise_for_status()
        return response.json() if response.content else None
