"""A family that another package brings is served like one of Lanewise's own."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from lanewise import Engine
from tests.families.qwen3.models import tiny_qwen3

PROMPT = [5, 7, 11]


def install(site):
    """The package, with the records that pip would write for it."""
    package, records = site / "acme", site / "acme-1.0.dist-info"
    shutil.copytree(Path(__file__).with_name("acme"), package, ignore=shutil.ignore_patterns("__pycache__"))
    records.mkdir()
    (records / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (records / "entry_points.txt").write_text("[lanewise.families]\nacme = acme\n")


def test_an_installed_package_serves_its_own_architecture_with_a_chosen_cache(tmp_path, device):
    model, site = tiny_qwen3(tmp_path / "model"), tmp_path / "site"
    with Engine(str(model), device=device, context=64, parallel=1, cache_type_k="q8_0", fa_window=6) as engine:
        expected = engine.generate(PROMPT, max_tokens=8, temperature=0)
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "acme"}))
    install(site)

    flags = ["--target", str(model), "--device", device, "--context", "64", "--port", "0"]
    flags += ["--cache-type-k", "q8_0", "--fa-window", "6"]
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
