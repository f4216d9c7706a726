"""The main job on real weights: the two SDKs each complete a loop of tool calls, and a coding agent reads a file.

    make agent [TARGET=MODEL]

The server gets `--target` and no other flag, and no request sets a sampling control. The agent is pi, which has a short
prompt. It is installed from npm unless it is on PATH, and runs with a home of its own, offline and without telemetry.
It asks for no thinking: behind its prompt, SmolLM3 can reason for thousands of tokens before it acts.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from anthropic import Anthropic
from openai import OpenAI

PI = "@mariozechner/pi-coding-agent@0.73.1"
PATIENCE_S = 1800  # two cores read some 20 tokens a second

NAME, PURPOSE = "get_stock", "Get the number of items in stock for a product."
SCHEMA = {"type": "object", "properties": {"product": {"type": "string"}}, "required": ["product"]}
STOCK = {"lantern": 417, "compass": 263}
QUESTIONS = {f"Call get_stock for the product '{product}'.": count for product, count in STOCK.items()}
MOST_TURNS = 4  # for one question


def stock_of(arguments):
    return json.dumps({"in_stock": STOCK.get(arguments["product"].lower(), 0)})


def openai_turn(root, messages):
    """Adds a reply and its calls' results. Returns its text, and counts of calls, prompt and cached tokens."""
    client = OpenAI(base_url=f"{root}/v1", api_key="local", timeout=PATIENCE_S)
    tool = {"type": "function", "function": {"name": NAME, "description": PURPOSE, "parameters": SCHEMA}}
    reply = client.chat.completions.create(model="any", messages=messages, tools=[tool])
    message, usage = reply.choices[0].message, reply.usage
    messages.append(message.model_dump(exclude_none=True))
    for call in (calls := message.tool_calls or []):
        result = stock_of(json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content or "", len(calls), usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def anthropic_turn(root, messages):
    client = Anthropic(base_url=root, api_key="local", timeout=PATIENCE_S)
    tool = {"name": NAME, "description": PURPOSE, "input_schema": SCHEMA}
    with client.messages.stream(model="any", max_tokens=2000, messages=messages, tools=[tool]) as stream:
        reply = stream.get_final_message()
    messages.append({"role": "assistant", "content": reply.content})
    if calls := [block for block in reply.content if block.type == "tool_use"]:
        results = [{"type": "tool_result", "tool_use_id": call.id, "content": stock_of(call.input)} for call in calls]
        messages.append({"role": "user", "content": results})
    text, cached = "".join(b.text for b in reply.content if b.type == "text"), reply.usage.cache_read_input_tokens
    return text, len(calls), reply.usage.input_tokens + cached, cached


def tool_loop(root, turn):
    messages, earlier = [], 0
    for question, count in QUESTIONS.items():
        messages.append({"role": "user", "content": question})
        for _ in range(MOST_TURNS):
            text, calls, prompt, cached = turn(root, messages)
            print(f"  {prompt} prompt tokens, {cached} cached; {calls} calls; {text!r:.100}", flush=True)
            assert cached >= earlier, f"the prompt before it, of {earlier} tokens, was computed again"
            earlier = prompt
            if not calls:
                break
        assert str(count) in text, f"the answer lacks {count}, which only the tool knows"


def coding_agent(root, folder):
    if not (pi := shutil.which("pi")):
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, PI], check=True)
        pi = folder / "node_modules/.bin/pi"
    project, settings = folder / "project", folder / ".pi/agent"
    project.mkdir()
    settings.mkdir(parents=True)
    (project / "settings.ini").write_text("[server]\nname = heron\nport = 48213\n")
    model = {"id": "any", "reasoning": True, "compat": {"thinkingFormat": "qwen"}}
    provider = {"baseUrl": f"{root}/v1", "api": "openai-completions", "apiKey": "local", "models": [model]}
    (settings / "models.json").write_text(json.dumps({"providers": {"lanewise": provider}}))
    question = "Read the file settings.ini with the read tool, and tell me which port it sets."
    run = subprocess.run(
        [pi, "--provider", "lanewise", "--model", "any", "--thinking", "off", "--print", question],
        cwd=project,
        env={"PATH": os.environ["PATH"], "HOME": str(folder), "PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    print(f"  {(run.stdout + run.stderr).strip()!r:.300}")
    assert (run.returncode, "48213" in run.stdout) == (0, True), "the answer lacks the port"


@contextmanager
def serving(target, log, *flags):
    """The server's address. Its log is printed at the end."""
    with log.open("w") as stream:
        server = subprocess.Popen(
            [sys.executable, "-m", "lanewise", "serve", "--target", target, *flags], stderr=stream
        )
    try:
        while not (found := re.search(r"^Serving .* (\S+)/v1$", log.read_text(), re.MULTILINE)):
            assert server.poll() is None, "the server did not start"
            time.sleep(1)
        yield found[1]
    finally:
        server.terminate()
        server.wait()
        print(log.read_text())


def main(target):
    with TemporaryDirectory() as name, serving(target, Path(name, "log")) as root:
        for title, turn in (("OpenAI's SDK", openai_turn), ("Anthropic's SDK", anthropic_turn)):
            print(title, flush=True)
            tool_loop(root, turn)
        print("pi", flush=True)
        coding_agent(root, Path(name))
    print("PASS")


if __name__ == "__main__":
    main(*sys.argv[1:])
