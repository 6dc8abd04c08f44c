"""Tiny models with custom chat templates."""

from tests.helpers.models import VOCABULARY, make_tokenizer, save_model

END, ROLE = len(VOCABULARY), len(VOCABULARY) + 1
EACH_MESSAGE = "{%% for m in messages %%}%s{%% endfor %%}"
CHAT_TEMPLATE = EACH_MESSAGE % "<role>{{ m.content }}<end>\n" + "{% if add_generation_prompt %}<role>{% endif %}"


def save_chat_model(template=CHAT_TEMPLATE, row_count=ROLE + 1, **settings):
    """Save a model in ./base whose tokenizer has `template` and the added tokens <end> and <role>."""
    save_model("base", vocab_size=row_count, **settings)
    tokenizer = make_tokenizer(chat_template=template)
    tokenizer.add_tokens(["<end>", "<role>"], special_tokens=True)
    tokenizer.save_pretrained("base")
    return "base"
