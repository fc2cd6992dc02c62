"""The Kubernetes manifest, the Slurm script and the Docker image agree with what they start or install."""

import os
import subprocess
import tomllib
from pathlib import Path

import yaml

from ssd_tune.cli.commands import search, serve
from ssd_tune.settings import load_settings
from support.docs import ROOT, blocks


def recipe(heading):
    return next(
        each.code for each in blocks(ROOT / "docs" / "several-machines.md") if each.heading == heading
    )


def test_the_kubernetes_manifest(site):
    deployment, service = yaml.safe_load_all(recipe("Kubernetes"))
    template = deployment["spec"]["template"]
    (container,) = template["spec"]["containers"]
    assert container["command"][:2] == ["ssd-tune", "serve"]
    settings = load_settings(serve.Settings, container["command"][2:])
    (port,) = container["ports"]
    assert (settings.host, settings.port) == ("0.0.0.0", port["containerPort"])
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert service["spec"]["ports"][0]["targetPort"] == port["name"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert site.ask(container[probe]["httpGet"]["path"])[0] == 200
    pause = container["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert pause + settings.drain_timeout < template["spec"]["terminationGracePeriodSeconds"]
    mounts = [mount["mountPath"] for mount in container["volumeMounts"]]
    for path in (settings.config, settings.target, settings.draft, settings.api_key_file, settings.cache_dir):
        assert any(map(Path(path).is_relative_to, mounts))


def test_the_slurm_script(tmp_path):
    programs = {
        "scontrol": r'printf "node0\nnode1\n"',
        "srun": 'echo "$1"; shift 2; SLURM_NODEID=1 "$@"',
        "torchrun": 'echo "$@"',
    }
    folder = tmp_path / ".venv" / "bin"
    folder.mkdir(parents=True)
    (folder / "activate").write_text(f'PATH="{folder}:$PATH"')
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = os.environ | {"SLURM_NNODES": "2", "SLURM_CPUS_PER_TASK": "32"}
    printed = subprocess.check_output(["bash", "-ec", recipe("Slurm")], cwd=tmp_path, env=job, text=True)
    launch, _, words = " ".join(printed.split()).partition(" -m ssd_tune search ")
    node = "--nnodes 2 --nproc-per-node 4 --node-rank 1 --master-addr node0 --master-port 29500"
    assert launch == f"--cpus-per-task=32 {node}"
    assert load_settings(search.Settings, words.split()).budget == 3600


def test_the_image_gets_every_file_that_its_install_reads():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    packaged = project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"]
    needed = {Path(each).parts[0] for each in packaged}
    needed |= {"pyproject.toml", "constraints.txt", project["project"]["readme"]}
    assert {
        line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line[:1] == "!"
    } == needed
