"""Messages with images, through real processors around a tiny vocabulary."""

import pytest
import torch
import transformers
from PIL import Image
from typer.testing import CliRunner

from tests.models.vision.processors import (
    ANSWER,
    BOS,
    CLOSE,
    IMAGE_PROCESSORS,
    IS,
    OPEN,
    THIS,
    WHAT,
    checkpoint,
    picture,
)
from tests.models.vision.support import (
    BREAK,
    END,
    IMAGE,
    MLLAMA_IMAGE,
    check_outputs,
    each,
    tiny,
)
from tests.support.worded import worded
from zoo.cli import app

GREEDY = {"max_tokens": 4, "temperature": 0}


def prompts_of(model, chats):
    return [model.prompt_reader.chat(messages, "a conversation") for messages in chats]


def question(*images, text="what is this"):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def by_hand(case, images):
    """The reference's inputs for `question` about a wide image and a square one."""
    kind, options = IMAGE_PROCESSORS[case]
    options = {name: value for name, value in options.items() if name != "image_seq_length"}
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**options)
    inputs = dict(processor([images], return_tensors="pt"))
    inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
    shown = {"llava": [IMAGE] * 32, "gemma3": [OPEN, *[IMAGE] * 16, CLOSE] * 2, "mllama": [MLLAMA_IMAGE] * 2}
    shown["mistral3"] = [
        token for width in (4, 2) for end in (BREAK, END) for token in (*[IMAGE] * width, end)
    ]
    shown["gemma4"] = [token for count in (55, 64) for token in (OPEN, *[IMAGE] * count, CLOSE)]
    ids = [BOS, *shown.get(case, [IMAGE] * (8 + 4)), WHAT, IS, THIS, ANSWER]
    ids = torch.tensor([[IMAGE] * 32 + [BOS, WHAT, IS, THIS] if case == "paligemma" else ids])
    if case == "mllama":
        after = torch.arange(ids.shape[1])[:, None] >= torch.tensor([1, 2])
        inputs["cross_attention_mask"] = after[None, :, :, None] * inputs["aspect_ratio_mask"][:, None]
    elif case in ("gemma3", "paligemma"):
        inputs["token_type_ids"] = (ids == IMAGE).long() * (case == "gemma3")
    return inputs | {"input_ids": ids}


@pytest.mark.parametrize("case", each())
def test_images_and_paths_reach_the_model_with_one_bos(load, case, tmp_path):
    images = [picture(), picture(16, 16, seed=1)]
    images[1].save(tmp_path / "square.png")
    model, expected = (
        load(checkpoint(case), max_length=256 if case == "gemma4" else None),
        by_hand(case, images),
    )
    messages = question(images[0], tmp_path / "square.png")
    (prompt,) = prompts_of(model, [messages])
    assert prompt.ids == expected["input_ids"][0].tolist()
    assert model.chat(messages, **GREEDY) == model.generate([expected], **GREEDY)


@pytest.mark.parametrize("case", ["llava", "gemma3", "mllama"])
@pytest.mark.parametrize("template_writes_bos", [True, False])
def test_there_is_one_bos_with_or_without_images(load, case, template_writes_bos):
    model = load(checkpoint(case, template_writes_bos))
    plain = [{"role": "user", "content": "what is this"}]
    with_image, *texts = prompts_of(model, [question(picture()), question(), plain])
    assert with_image.ids.count(BOS) == 1
    assert [prompt.ids for prompt in texts] == [[BOS, WHAT, IS, THIS, ANSWER]] * 2
    assert model.tokenize("what is") == [[BOS, WHAT, IS]]


def test_a_saved_model_still_chats_about_images(load, tmp_path):
    images = [picture(), picture(16, 16, seed=1)]
    load(checkpoint("llava")).save(tmp_path)
    outputs = load(tmp_path, 2).chat(question(*images), **GREEDY)
    check_outputs(tiny("llava").model, [by_hand("llava", images)], outputs)


def test_a_photo_is_turned_upright(load, tmp_path):
    model, exif = load(checkpoint("qwen2_vl")), Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    picture().rotate(90, expand=True).convert("RGBA").save(tmp_path / "photo.png", exif=exif)
    turned, upright = prompts_of(model, [question(str(tmp_path / "photo.png")), question(picture())])
    assert torch.equal(turned.images[0].pixels, upright.images[0].pixels)


def test_bad_images_are_refused_and_the_model_lives_on(load, tmp_path):
    model = load(checkpoint("llava"), 2)
    (tmp_path / "text.png").write_text("no image")
    picture(200, 200).save(tmp_path / "cut.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "cut.png").read_bytes()[:5000])
    for side in (10_000, 100_000):
        (tmp_path / f"{side}.ppm").write_text(f"P6 {side} {side} 255\n")
    faults = [
        (tmp_path / "absent.png", OSError, "absent.png"),
        (tmp_path, OSError, "no image file"),
        (tmp_path / "text.png", OSError, "text.png cannot be read"),
        (tmp_path / "cut.png", OSError, "cut.png cannot be decoded"),
        (tmp_path / "10000.ppm", ValueError, "10000 x 10000"),
        (tmp_path / "100000.ppm", ValueError, "limit of 67108864 pixels"),
        (picture(2000, 1), ValueError, "2000 x 1"),
        (Image.new("RGB", (0, 0)), ValueError, "0 x 0"),
        ((tmp_path / "text.png").as_uri(), ValueError, "URL"),
        (None, ValueError, "PIL image"),
    ]
    for image, kind, message in faults:
        with pytest.raises(kind, match=message):
            model.chat(question(image))
    assert len(model.chat(question(picture()), **GREEDY)[0].token_ids) == 4


@pytest.mark.parametrize("case", each())
def test_a_placeholder_in_the_text_is_refused(load, case):
    model = load(checkpoint(case))
    for images in ([picture()], []):
        with pytest.raises(ValueError, match="placeholders|one message with images"):
            model.chat(question(*images, text="what is <image>"))


def test_parts_that_a_model_cannot_take_are_refused(load):
    with pytest.raises(ValueError, match="text or image.*video"):
        load(checkpoint("qwen2_vl")).chat(
            [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]
        )
    with pytest.raises(ValueError, match="type text, but"):
        load(worded().folder).chat(question(picture()))


def test_the_command_line_takes_images(load, tmp_path):
    picture().save(path := tmp_path / "wide.png")
    folder = str(checkpoint("qwen2_5_vl"))
    options = ["--image", str(path), "--max-tokens", "4", "--temperature", "0", "--device", "cpu"]
    result = CliRunner().invoke(app, ["generate", folder, "what is this", *options])
    assert result.stdout == load(folder).chat(question(path), **GREEDY)[0].text + "\n"
