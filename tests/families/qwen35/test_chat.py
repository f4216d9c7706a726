from lanewise.core.family import tokenizer_of
from lanewise.core.text.markup import JSON_IN_TAGS
from lanewise.core.weights.source import open_checkpoint
from lanewise.families.qwen35.chat import markup
from tests.support.chat_models import chat_model
from tests.support.chat_templates import JSON


def test_a_models_tokenizer_knows_that_its_calls_are_tagged(tmp_path):
    tokenizer = tokenizer_of(open_checkpoint(str(chat_model(tmp_path))))
    assert tokenizer.markup.calls.opener == "<tool_call>\n<function="


def test_a_template_that_asks_for_json_gets_json():
    assert markup(JSON).calls == JSON_IN_TAGS
