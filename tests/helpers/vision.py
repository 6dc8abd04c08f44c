"""A tiny random vision model with a real processor, and images for it."""

import PIL.Image
import torch
from transformers import AutoConfig, AutoModelForImageTextToText, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from rollouts.images import encode_data_url, encode_png
from tests.helpers.models import BOS, EOS, GROUPED, make_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def save_vision_model(directory, edit=None, **text_config):
    """Save a model that encodes an image as up to 2 by 2 tiles and a global view, of 4 tokens each."""
    tokenizer = make_tokenizer(chat_template=None)
    tokenizer.add_tokens(["<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))], special_tokens=True)
    images = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    ids = {"vocab_size": len(tokenizer), "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": 2}
    vision = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "idefics3",
        text_config={"model_type": "llama", "initializer_range": 0.2} | GROUPED | ids | text_config,
        vision_config=vision | {"image_size": 16, "patch_size": 4, "initializer_range": 0.2},
        image_token_id=processor.image_token_id,
        pad_token_id=2,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    if edit:
        with torch.no_grad():
            edit(model)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return str(directory)


def make_image(color, size=(20, 10)):
    """Return a PNG file of `color` with a white corner."""
    image = PIL.Image.new("RGB", size, color)
    image.paste("white", (0, 0, size[0] // 3, size[1] // 2))
    return encode_png(image)


def make_image_rows():
    """Return rows with one image, none, two, and the first row's text with another image."""
    red, blue, green = (encode_data_url(make_image(*case)) for case in [("red",), ("blue",), ("green", (9, 9))])
    rows = [
        {"problem": "what is it?", "image": red},
        {"problem": "what is 1+1?"},
        {"problem": "is <image2> like <image1>?", "images": [blue, green]},
        {"problem": "what is it?", "image": blue},
    ]
    return [row | {"answer": "7", "completion": "it is 7", "chosen": "7", "rejected": "no"} for row in rows]
