import json

import pytest

from strata_jax import StrataError
from strata_jax.text.template_files import TemplateSources, read_template_file

PLAIN, WITH_TOOLS = '{{ "a" + messages[0].content }}\n', "{{ tools }}{{ messages }}"
NAMED = [{"name": "tool_use", "template": WITH_TOOLS}, {"name": "default", "template": PLAIN}]


@pytest.mark.parametrize(
    ("name", "text", "sources"),
    [
        ("chat_template.jinja", PLAIN, [PLAIN]),
        ("chat_template.json", json.dumps({"chat_template": PLAIN}), [PLAIN]),
        ("renamed.txt", "\ufeff" + json.dumps({"eos_token": "a", "chat_template": PLAIN}, indent=2), [PLAIN]),
        ("tokenizer_config.json", json.dumps({"chat_template": NAMED}), [PLAIN, WITH_TOOLS]),
    ],
)
def test_the_template_inside_a_file(tmp_path, name, text, sources):
    (tmp_path / name).write_text(text)
    assert read_template_file(tmp_path / name) == TemplateSources(*sources)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"eos_token": "messages"}', "holds no chat_template"),
        ('{"chat_template": "{{ messages }}"', "not valid"),
        ("# A model card", "no chat template"),
        (" \n", "empty"),
        ("{% if messages %}", "cannot be read"),
    ],
)
def test_a_file_without_one_is_refused(tmp_path, text, cause):
    (tmp_path / "file").write_text(text)
    with pytest.raises(StrataError, match=cause):
        read_template_file(tmp_path / "file")
