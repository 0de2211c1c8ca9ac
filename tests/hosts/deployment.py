"""What infra/ gives each container, read from its files."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCKERFILE = (ROOT / "infra" / "Dockerfile").read_text().replace("\\\n", " ")
IMAGE_ENVIRONMENT = dict(re.findall(r"(\w+)=(\S+)", re.search("^ENV .*", DOCKERFILE, re.M)[0]))
IMAGE_DIRECTORY = re.search("^WORKDIR (.*)", DOCKERFILE, re.M)[1]


def find_program(name):
    path = shutil.which(name)
    assert path, f"{name} is not installed. Run `make tools`."
    return Path(path)


def copy_infra(directory):
    """A copy of infra/ with new secrets."""
    shutil.copytree(ROOT / "infra", directory, ignore=shutil.ignore_patterns("secrets"))
    subprocess.run([directory / "make-secrets.sh"], check=True, capture_output=True)
    return directory


def read_services(infra):
    options = [f"--file=compose{part}.yaml" for part in ("", ".s3", ".gpu")]
    output = subprocess.check_output(
        [
            find_program("docker-compose"),
            *options,
            "--env-file=secrets/env",
            "config",
            "--format=json",
        ],
        cwd=infra,
        env={"PATH": os.environ["PATH"]},
    )
    return json.loads(output)["services"]


def read_image_files(program_directory):
    """The text of each file that the Dockerfile adds, by its path."""
    files = {path: text for text, path in re.findall(r"echo '(.*?)' > (\S+)", DOCKERFILE)}
    for source, target in re.findall(r"^COPY --chmod=755 (\S+) (\S+)", DOCKERFILE, re.M):
        files[f"{program_directory}/{Path(target).name}"] = (ROOT / source).read_text()
    return files
