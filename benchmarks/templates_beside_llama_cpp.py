"""Compares the prompts that a folder of chat templates gives here with those of llama.cpp's server.

    python -m benchmarks.templates_beside_llama_cpp llama.cpp/models/templates --model ANY.gguf --server llama-server

The model lends its tokenizer alone, so the smallest will do.
"""

import argparse
import json
import socket
import subprocess
import time
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx

from lanewise.core.errors import RequestError
from lanewise.core.text.chat import Chat, Tool
from lanewise.core.text.prompts.caps import common_length
from lanewise.core.text.prompts.prompt import encode_prompt
from lanewise.core.text.tokenizer import Tokenizer
from lanewise.core.text.vocabulary import NO_CONVENTIONS, read_vocabulary
from lanewise.core.weights.source import open_checkpoint
from lanewise.families.llama.chat import markup

_PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer", "description": "How long."},
}
_TOOL = Tool("weather", "Look up a forecast.", {"type": "object", "properties": _PROPERTIES, "required": ["city"]})
_SYSTEM, _ASK = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the weather?"}
_ANSWER = {"role": "assistant", "content": "It is sunny."}


def _exchange(*cities: str) -> list[dict[str, Any]]:
    ids = {city: city.ljust(9, "0") for city in cities}
    functions = {city: {"name": "weather", "arguments": json.dumps({"city": city, "days": 2})} for city in cities}
    calls = [{"id": ids[city], "type": "function", "function": functions[city]} for city in cities]
    results = [{"role": "tool", "tool_call_id": ids[city], "name": "weather", "content": "Sunny."} for city in cities]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


CHATS = {
    "question": Chat([_ASK]),
    "system": Chat([_SYSTEM, _ASK]),
    "history": Chat([_SYSTEM, _ASK, _ANSWER, _ASK]),
    "tools": Chat([_SYSTEM, _ASK], tools=[_TOOL]),
    "call": Chat([_SYSTEM, _ASK, *_exchange("Oslo")], tools=[_TOOL]),
    "calls": Chat([_SYSTEM, _ASK, *_exchange("Oslo", "Rome"), _ANSWER, _ASK], tools=[_TOOL]),
}
VARIABLES = {"enable_thinking": True}  # which llama.cpp sets unless it is told otherwise


def ours(tokenizer: Tokenizer, chat: Chat) -> str | None:
    with suppress(RequestError):
        return tokenizer.decode(encode_prompt(tokenizer, replace(chat, variables=VARIABLES), special_tokens=False))
    return None


def theirs(server: str, model: str, template: Path) -> dict[str, str | None]:
    """The prompt of each chat. None where it is refused."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["--model", model, "--chat-template-file", str(template), "--port", str(port), "--jinja", "--no-warmup"]
    process = subprocess.Popen([server, *flags, "-c", "256"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if client.get("/health").is_success:
                        return {name: _applied(client, chat) for name, chat in CHATS.items()}
                time.sleep(0.05)
        return dict.fromkeys(CHATS)
    finally:
        process.kill()
        process.wait()


def _applied(client: httpx.Client, chat: Chat) -> str | None:
    functions = [{"name": t.name, "description": t.description, "parameters": t.parameters} for t in chat.tools]
    tools = [{"type": "function", "function": function} for function in functions]
    body = {"messages": chat.messages, "tools": tools, "chat_template_kwargs": VARIABLES}
    prompt: str | None = client.post("/apply-template", json=body).json().get("prompt")
    return prompt


def verdict(here: str | None, there: str | None) -> tuple[str, str]:
    """How two prompts compare, and where they part."""
    if here is None or there is None:
        return "refused " + ("by both" if here == there else "here" if here is None else "there"), ""
    start = max(0, common_length(here, there) - 20)
    return ("same", "") if here == there else ("differs", f"{here[start:][:90]!r} against {there[start:][:90]!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--server", default="llama-server")
    given, counts = parser.parse_args(), {name: Counter[str]() for name in CHATS}
    for path in sorted(given.folder.glob("*.jinja")):
        vocabulary = read_vocabulary(open_checkpoint(given.model), NO_CONVENTIONS)
        assert vocabulary is not None
        tokenizer = Tokenizer(replace(vocabulary, chat_template=path.read_text("utf-8")), markup)
        for name, there in theirs(given.server, given.model, path).items():
            kind, detail = verdict(ours(tokenizer, CHATS[name]), there)
            counts[name][kind] += 1
            if kind != "same":
                print(f"{path.stem}, {name}: {kind} {detail}")
    for name, count in counts.items():
        print(f"{name}: {', '.join(f'{number} {kind}' for kind, number in count.most_common())}")


if __name__ == "__main__":
    main()
