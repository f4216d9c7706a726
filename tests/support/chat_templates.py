"""Small chat templates in the forms of the families' own, and the real ones where the fixtures are at hand."""

import pytest

from tests.support.models import FIXTURES

# Qwen3.5's form: the prompt opens the reasoning, old reasoning is dropped, and each argument of a call has a tag.
TAGGED = r"""
{%- set system = messages[0].content | trim if messages[0].role == 'system' else '' %}
{%- if tools or system %}
    {{- '<|im_start|>system\n' }}
    {%- for tool in tools or [] %}{{ 'Tool: ' ~ tool | tojson ~ '\n' }}{% endfor %}
    {{- system ~ '<|im_end|>\n' }}
{%- endif %}
{%- set asked = namespace(at=none) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}
{%- if asked.at is none %}{{ raise_exception('Nobody asked anything.') }}{% endif %}
{%- for turn in messages %}
    {%- set text = turn.content | trim %}
    {%- if turn.role == 'user' %}
        {{- '<|im_start|>user\n' ~ text ~ '<|im_end|>\n' }}
    {%- elif turn.role == 'tool' %}
        {%- if loop.first or loop.previtem.role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
        {{- '\n<tool_response>\n' ~ text ~ '\n</tool_response>' }}
        {%- if loop.last or loop.nextitem.role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
    {%- elif turn.role == 'assistant' %}
        {{- '<|im_start|>assistant\n' }}
        {%- if loop.index > asked.at %}{{ '<think>\n' ~ turn.reasoning_content | trim ~ '\n</think>\n\n' }}{% endif %}
        {{- text }}
        {%- for call in turn.tool_calls %}
            {{- '\n' if not loop.first else '\n\n' if text else '' }}
            {{- '<tool_call>\n<function=' ~ call.function.name ~ '>\n' }}
            {%- for key, value in call.function.arguments.items() %}
                {%- set nested = value is iterable and value is not string %}
                {{- '<parameter=' ~ key ~ '>\n' ~ (value | tojson if nested else value) ~ '\n</parameter>\n' }}
            {%- endfor %}
            {{- '</function>\n</tool_call>' }}
        {%- endfor %}
        {{- '<|im_end|>\n' }}
    {%- elif not loop.first %}
        {{- raise_exception('Only the first message may be a system message.') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n<think>\n' ~ ('\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# gpt-oss's form: messages in channels, one call to a turn, and no place for a remark beside reasoning.
CHANNELS = r"""
{%- if tools %}{{ '<|start|>developer<|message|>' ~ tools | tojson ~ '<|end|>' }}{% endif %}
{%- for turn in messages %}
    {%- if turn.role == 'tool' %}
        {{- '<|start|>functions.' ~ turn.name ~ ' to=assistant<|channel|>commentary<|message|>' }}
        {{- turn.content ~ '<|end|>' }}
    {%- elif turn.tool_calls %}
        {%- if turn.content and turn.thinking %}{{ raise_exception('Not both.') }}{% endif %}
        {%- set thought, call = turn.content or turn.thinking, turn.tool_calls[0].function %}
        {{- '<|start|>assistant<|channel|>analysis<|message|>' ~ thought ~ '<|end|>' if thought else '' }}
        {{- '<|start|>assistant to=functions.' ~ call.name ~ '<|channel|>commentary json<|message|>' }}
        {{- call.arguments | tojson ~ '<|call|>' }}
    {%- else %}
        {{- '<|start|>' ~ turn.role ~ '<|channel|>final' * (turn.role == 'assistant') }}
        {{- '<|message|>' ~ turn.content ~ '<|end|>' }}
    {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt else '' }}"""

# Gemma 4's form: arguments with bare keys and raw strings, and a whole tool loop in one turn.
QUOTED = r"""
{%- macro bare(value) %}
    {%- if value is string %}{{ '<|"|>' ~ value ~ '<|"|>' }}
    {%- elif value is mapping %}{{ '{' }}
        {%- for key, item in value.items() %}{{ ',' * (not loop.first) ~ key ~ ':' ~ bare(item) }}
        {%- endfor %}{{ '}' }}
    {%- elif value is iterable %}[{% for item in value %}{{ ',' * (not loop.first) ~ bare(item) }}{% endfor %}]
    {%- else %}{{ value | tojson }}{% endif %}
{%- endmacro %}
{%- if tools %}{{ '<|turn>system\n' ~ tools | tojson ~ '<turn|>\n' }}{% endif %}
{%- for turn in messages %}
    {%- if turn.role == 'tool' %}
        {{- '<|tool_response>' ~ bare(turn.content) ~ '<tool_response|>' }}
    {%- else %}
        {%- if loop.first or loop.previtem.role != 'tool' or turn.role != 'assistant' %}
            {{- '<|turn>' ~ turn.role | replace('assistant', 'model') ~ '\n' }}
        {%- endif %}
        {%- if turn.reasoning_content %}{{ '<|channel>thought\n' ~ turn.reasoning_content ~ '<channel|>' }}{% endif %}
        {{- turn.content }}
        {%- for call in turn.tool_calls %}
            {{- '<|tool_call>call:' ~ call.function.name ~ bare(call.function.arguments) ~ '<tool_call|>' }}
        {%- else %}{{ '<turn|>\n' }}{% endfor %}
    {%- endif %}
{%- endfor %}
{{- '<|turn>model\n' if add_generation_prompt and messages[-1].role != 'tool' else '' }}"""

# Qwen3's form: the model opens the reasoning, and a call is JSON in tags.
JSON = r"""
{%- if tools %}{{ '<|im_start|>system\nTools: ' ~ tools | tojson ~ '<|im_end|>\n' }}{% endif %}
{%- for turn in messages %}
    {%- if turn.role == 'tool' %}
        {{- '<|im_start|>user\n<tool_response>\n' ~ turn.content ~ '\n</tool_response>' }}
    {%- else %}
        {{- '<|im_start|>' ~ turn.role ~ '\n' }}
        {%- if turn.reasoning_content %}{{ '<think>\n' ~ turn.reasoning_content ~ '\n</think>\n\n' }}{% endif %}
        {{- turn.content }}
        {%- for call in turn.tool_calls %}
            {{- '\n' if turn.content or not loop.first else '' }}
            {{- '<tool_call>\n{"name": "' ~ call.function.name ~ '", "arguments": ' }}
            {{- call.function.arguments | tojson ~ '}\n</tool_call>' }}
        {%- endfor %}
    {%- endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' ~ ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""

# Llama 3's form: no reasoning, and a call is a whole reply of bare JSON.
BARE = r"""
{%- for turn in ([{'role': 'system', 'content': tools | tojson}] if tools else []) + messages %}
    {{- '<|start_header_id|>' ~ turn.role ~ '<|end_header_id|>\n\n' ~ turn.content | trim }}
    {%- for call in turn.tool_calls %}
        {{- '{"name": "' ~ call.function.name ~ '", "parameters": ' ~ call.function.arguments | tojson ~ '}' }}
    {%- endfor %}
    {{- '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""

# Neither reasoning nor tools.
PLAIN = r"""
{%- for turn in messages %}{{ '<|im_start|>' ~ turn.role ~ '\n' ~ turn.content ~ '<|im_end|>\n' }}{% endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""

# SmolLM3's form: tools are printed as Python prints them, and a reply is its content alone.
IN_CONTENT = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set header = '<|im_start|>assistant\n' %}
{%- if enable_thinking is false or '/no_think' in system %}
{%- set header = header ~ '<think>\n\n</think>\n' %}{% endif %}
{{- '<|im_start|>system\n' ~ system.replace('/no_think', '').replace('/think', '') }}
{%- if xml_tools %}{{ '\nCall these with JSON in <tool_call></tool_call>: ' ~ xml_tools }}{% endif %}
{%- if python_tools %}{{ '\nPut Python in <code></code>.' }}{% endif %}
{{- '<|im_end|>\n' }}
{%- for turn in messages if turn.role != 'system' %}
    {{- (header if turn.role == 'assistant' else '<|im_start|>user\n') ~ turn.content.lstrip('\n') ~ '<|im_end|>\n' }}
{%- endfor %}
{{- header if add_generation_prompt }}"""

# Granite 3's form: calls are a list in the content, and the switch for reasoning only changes the instructions.
LISTED = (
    r"""
{{- '<|im_start|>system\n' ~ ('Reason in <think></think>.' if thinking else 'Help.') }}
{%- if tools %}{{ ' Answer with <|tool_call|> and a list, to use these: ' ~ tools | tojson }}{% endif %}
{{- '<|im_end|>\n' }}"""
    + PLAIN
)

# Mistral's form: it insists on alternation and on ids of nine characters. CALLS stands for how it writes calls.
STRICT = r"""
{%- set turns = namespace(count=0) %}
{%- for turn in messages if turn.role != 'tool' and not turn.tool_calls %}
    {%- if turn.role != ['user', 'assistant'][turns.count % 2] %}{{ raise_exception('Take turns.') }}{% endif %}
    {%- set turns.count = turns.count + 1 %}
{%- endfor %}
{%- if tools is not none %}{{ '[TOOLS]' ~ tools | tojson }}{% endif %}
{%- for turn in messages %}
    {%- if turn.role == 'user' %}{{ '[INST]' ~ turn.content ~ '[/INST]' }}
    {%- elif turn.role == 'tool' %}
        {%- if turn.tool_call_id | length != 9 %}{{ raise_exception('An id has nine characters.') }}{% endif %}
        {{- '[RESULT]' ~ turn.tool_call_id ~ ': ' ~ turn.content ~ '[/RESULT]' }}
    {%- elif turn.tool_calls %}CALLS{{ eos_token }}
    {%- elif turn.content %}{{ turn.content ~ eos_token }}
    {%- else %}{{ raise_exception('A reply says something.') }}
    {%- endif %}
{%- endfor %}"""

REAL_QWEN35 = "qwen35/Qwen3.5-4B.jinja"


def real_template(name: str = REAL_QWEN35) -> str:
    """A published template, by its path among the fixtures. Skips the test without them."""
    if not (path := FIXTURES / name).exists():
        pytest.skip(f"needs the fixture {name}")
    return path.read_text("utf-8")
