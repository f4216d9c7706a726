"""A chat template for files without one. It gives the very prompts that Laguna XS.2 was published with."""

TEMPLATE = r"""
{%- set thinks = enable_thinking | default(false) -%}
{%- set opener = "<think>" if thinks else "</think>" -%}
{%- set persona = "You are a helpful, conversationally-fluent assistant made by Poolside. "
    "You are here to be helpful to users through natural language conversations." -%}
{%- set tags = {"system": "system", "user": "user", "tool": "tool_response"} -%}

{%- macro turn(tag, text) -%}
    {{ "<" ~ tag ~ ">\n" ~ text ~ "\n</" ~ tag ~ ">\n" }}
{%- endmacro -%}

{%- macro call_of(name, arguments) -%}
    {{ "<tool_call>" ~ name ~ "\n" }}
    {%- for key, value in arguments.items() -%}
        {{ "<arg_key>" ~ key ~ "</arg_key>\n" }}
        {{- "<arg_value>" ~ (value if value is string else value | tojson) ~ "</arg_value>\n" }}
    {%- endfor -%}
    {{ "</tool_call>" }}
{%- endmacro -%}

{%- macro manual() -%}
    {{ "\n\n### Tools\n\nYou may call functions to assist with the user query.\n" }}
    {{- "All available function signatures are listed below:\n" }}
    {{- turn("available_tools", tools | map("tojson") | join("\n")) ~ "\n" }}
    {{- "Wrap your thinking in '<think>', '</think>' tags, followed by a function call. " if thinks }}
    {{- "For each function call, return an unescaped XML-like object with function name and arguments " }}
    {{- "within '<tool_call>' and '</tool_call>' tags, like here:\n" }}
    {{- "<think> your thoughts here </think>\n" if thinks }}
    {{- call_of("function-name", {"argument-key": "value-of-argument-key"}) }}
{%- endmacro -%}

{%- macro reply(message, text) -%}
    {%- set given = [message.reasoning, message.reasoning_content, ""] | select("string") | first -%}
    {%- set parts = text.split("</think>") -%}
    {%- set inline = parts[0].split("<think>")[-1].strip("\n") if parts[1:] else "" -%}
    {%- set thought, answer = given or inline, parts[-1].strip() -%}
    {{ turn("think", thought.strip()) if thought else "</think>\n" }}
    {{- answer ~ "\n" if answer }}
    {%- for made in message.tool_calls or [] -%}
        {{ call_of(made.function.name, made.function.arguments) ~ "\n" }}
    {%- endfor -%}
    {{ "</assistant>" }}
{%- endmacro -%}

{%- macro verbatim(text) -%}
    {{ opener if not text.startswith(opener) }}
    {{- text }}
    {{- "\n</assistant>" if not text.endswith(("</assistant>", "</assistant>\n")) }}
{%- endmacro -%}

{%- set instructed = messages and messages[0].role == "system" -%}
{%- set instructions = ((messages[0].content if instructed else persona) or "").rstrip() -%}
{{ "〈|EOS|〉" }}
{%- if instructions or tools -%}
    {{ turn("system", ("\n" ~ instructions if instructions else "") ~ (manual() if tools else "")) }}
{%- endif -%}
{%- for message in (messages[1:] if instructed else messages) -%}
    {%- set text = message.content if message.content is string else "" -%}
    {%- if message.role == "assistant" -%}
        {{ "<assistant>\n" ~ (verbatim(text) if render_assistant_messages_raw else reply(message, text)) ~ "\n" }}
    {%- elif message.role in tags -%}
        {{ turn(tags[message.role], text) }}
    {%- endif -%}
{%- endfor -%}
{{ "<assistant>\n" ~ opener if add_generation_prompt }}
"""
