"""A family that another package brings is served like one of Lanewise's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from lanewise import Engine
from lanewise.families import llama
from tests.families.llama.models import tiny_llama

PROMPT = [5, 7, 11]
PACKAGE = """
from acme.loader import load
from lanewise.core.family import Family

FAMILY = Family("acme", architectures=("acme",), model_types=("acme",), load=load)
"""


def install(site):
    """Llama's folder under another name, with the records that pip would write for it."""
    package, records = site / "acme", site / "acme-1.0.dist-info"
    shutil.copytree(Path(llama.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in package.glob("*.py"):
        file.write_text(file.read_text().replace(llama.__name__, "acme"))
    (package / "__init__.py").write_text(PACKAGE)
    records.mkdir()
    (records / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (records / "entry_points.txt").write_text("[lanewise.families]\nacme = acme\n")


def test_an_installed_package_serves_its_own_architecture(tmp_path, device):
    model, site = tiny_llama(tmp_path / "model"), tmp_path / "site"
    with Engine(str(model), device=device, context=64, parallel=1) as engine:
        expected = engine.generate(PROMPT, max_tokens=8, temperature=0)
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "acme"}))
    install(site)

    flags = ["--target", str(model), "--device", device, "--context", "64", "--port", "0"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))}
    command = [sys.executable, "-m", "lanewise", "serve", *flags]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = [""]
            while not log[-1].startswith("Serving"):
                log.append(server.stderr.readline())
                assert log[-1], "".join(log)
            body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "logprobs": 0}
            reply = httpx.post(f"{log[-1].split()[-1]}/completions", json=body, timeout=60, trust_env=False).json()
        finally:
            server.terminate()
    assert "(acme, " in "".join(log)
    assert reply["choices"][0]["logprobs"]["token_logprobs"] == list(expected.logprobs)
