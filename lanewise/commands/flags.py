"""Flags that several commands share. A parameter's name gives the flag its own."""

from typing import Annotated, Any

import typer


def _model(description: str, metavar: str | None = None) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Model")


def _reply(description: str, metavar: str) -> Any:
    return typer.Option(help=description, metavar=metavar, rich_help_panel="Reply")


def _switch(name: str, description: str, panel: str) -> Any:
    return typer.Option(name, help=description, rich_help_panel=panel)


Target = Annotated[str | None, _model("A GGUF file, a safetensors file or folder, or a hub name.", "MODEL")]
Synthetic = Annotated[str | None, _model("Instead of a target, random weights of a shape such as qwen35-27b.", "NAME")]
Drafter = Annotated[str | None, _model("A smaller model with the same vocabulary, to draft with.", "MODEL")]
Device = Annotated[str, _model("auto, cpu, cuda or cuda:N.", "NAME")]
Context = Annotated[int | None, _model("Tokens of prompt plus reply. By default 8192, or the model's limit.", "N")]
Parallel = Annotated[int, _model("Streams in flight.", "N")]
NoDrafts = Annotated[bool, _switch("--no-drafts", "Decode one token a round. Replies do not change.", "Model")]

System = Annotated[str | None, _reply("A system message.", "TEXT")]
MaxTokens = Annotated[int | None, _reply("The longest reply. By default, whatever the context has room for.", "N")]
Stop = Annotated[list[str] | None, _reply("End the reply before this text. May be repeated.", "TEXT")]
IgnoreEos = Annotated[bool, _switch("--ignore-eos", "Go on past the end of the model's turn.", "Reply")]
Seed = Annotated[int | None, _reply("The same seed gives the same reply. By default a random one.", "N")]
Temperature = Annotated[float, _reply("0 is greedy.", "X")]
TopK = Annotated[int, _reply("Draw from the likeliest N tokens; 0 keeps all.", "N")]
TopP = Annotated[float, _reply("Draw from the likeliest tokens that add up to this probability.", "X")]
MinP = Annotated[float, _reply("Drop tokens less than X times as likely as the best.", "X")]
RepetitionPenalty = Annotated[float, _reply("Above 1, tokens seen before become less likely.", "X")]
PresencePenalty = Annotated[float, _reply("Taken from the logit of each token already in the reply.", "X")]
FrequencyPenalty = Annotated[float, _reply("The same, once for each time that it appears.", "X")]
