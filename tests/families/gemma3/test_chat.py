from lanewise.families import gemma3
from tests.support.chat_forms import ASK, WEATHER, Said, asking
from tests.support.chat_models import chat_tokenizer
from tests.support.chat_templates import PLAIN
from tests.support.requests import request_for


def test_tools_are_taught_in_a_template_that_has_no_place_for_them():
    tokenizer, call = chat_tokenizer(PLAIN, gemma3.markup), Said("", "", [("weather", {"city": "Oslo"})]).message()
    chat = asking(tools=[WEATHER], messages=[ASK, call, {"role": "tool", "content": "Rain."}])
    before, _, after = tokenizer.decode(request_for(tokenizer, chat).prompt).partition(ASK["content"])
    assert WEATHER.description in before
    assert '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>' in after
    assert "Rain." in after
