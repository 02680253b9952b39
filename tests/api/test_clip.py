"""CLIP's two towers, against transformers."""

import base64
import functools
import io
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import logitpack
from tests.api.test_pooling import assert_close, run
from tests.serving.support import serve_thread
from tests.support.configs import VOCAB
from tests.support.models import EOS, tiny_checkpoint, tiny_tokenizer
from tests.support.pooled import TEXTS, saved

_PROCESSOR = getattr(transformers, "CLIPImageProcessorPil", None) or transformers.CLIPImageProcessor
PROCESSOR = _PROCESSOR(size={"shortest_edge": 40}, crop_size=40)  # 101 tokens, and 10 to a pack


@functools.cache
def clip(activation="quick_gelu", eos=EOS):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    sizes["hidden_act"] = activation
    text = {"hidden_size": 32, "vocab_size": VOCAB, "max_position_embeddings": 24}
    config = transformers.CLIPConfig(
        text_config=sizes | text | {"eos_token_id": eos, "bos_token_id": 1},
        vision_config=sizes | {"hidden_size": 48, "image_size": 40, "patch_size": 4},
        projection_dim=20,
    )
    model, generator = transformers.CLIPModel(config).eval(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        is_gain = bool((weight == 1).all())
        weight.data = torch.randn(weight.shape, generator=generator) * 0.15 + is_gain
    return model, saved(model, tiny_tokenizer("eos"), PROCESSOR)


def pictures(count):
    random = np.random.default_rng(0)
    shapes = [(*random.integers(20, 90, 2), 3) for _ in range(count)]
    images = [Image.fromarray(random.integers(256, size=s, dtype=np.uint8)) for s in shapes]
    return [each.convert(("RGB", "L", "RGBA")[n % 3]) for n, each in enumerate(images)]


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


@torch.no_grad()
def features(model, item):
    if isinstance(item, Image.Image):
        found = model.get_image_features(**PROCESSOR(item, return_tensors="pt"))
    else:
        ids = tiny_tokenizer("eos")(item)["input_ids"] if isinstance(item, str) else item
        found = model.get_text_features(torch.tensor([ids]))
    return getattr(found, "pooler_output", found)[0].numpy()


@pytest.mark.parametrize(
    ("activation", "eos", "options"),
    [
        ("quick_gelu", EOS, {}),
        ("gelu", 9, {}),
        ("quick_gelu", EOS, {"backend": "xla", "tp_degree": 2, "buckets": [16]}),
    ],
)
def test_both_towers_match_transformers(activation, eos, options):
    reference, folder = clip(activation, eos)
    first, *rest = pictures(35 if not options else 11)
    items = [first, *TEXTS, *rest, [1, 30, 9, 40, 9]]
    with logitpack.load(folder, **options) as model:
        assert_close(model.embed(items), [features(reference, each) for each in items])
        with pytest.raises(logitpack.InputError, match="no language-model head"):
            model.logits(["a"])


def test_a_copy_from_memory_embeds_only_text_and_no_copy_swaps_weights():
    reference, folder = clip()
    with (
        logitpack.from_transformers(reference, tiny_tokenizer("eos")) as copied,
        logitpack.load(folder) as loaded,
    ):
        assert copied.info["tasks"] == ["embed"]
        assert_close(copied.embed(TEXTS), [features(reference, each) for each in TEXTS])
        for model in copied, loaded:
            with pytest.raises(logitpack.InputError, match="cannot swap weights"):
                model.update_weights(reference.state_dict())


def test_bad_images_are_named_and_large_ones_are_not_decoded(tmp_path):
    whole = png(pictures(1)[0])
    faults = {
        "50,000,000 pixels": png(Image.new("1", (8000, 7000)))[:100],  # only its header
        "100 times": Image.new("RGB", (500, 2)),
        "not an image": b"plain text",
        "cannot be read": whole[:200],
        "no file": tmp_path / "absent.png",
    }
    with logitpack.load(clip()[1]) as model:
        for cause, image in faults.items():
            with pytest.raises(logitpack.InputError, match=f"request 2: .*{cause}"):
                model.embed(["a", whole, image])
    with (
        logitpack.load(tiny_checkpoint("llama")) as model,
        pytest.raises(logitpack.InputError, match="only CLIP"),
    ):
        model.embed([whole])


def test_the_server_takes_bytes_and_no_path(tmp_path):
    (reference, folder), images = clip(), pictures(3)
    images[0].save(path := tmp_path / "a.png")
    encoded = [base64.b64encode(png(each)).decode() for each in images]
    with logitpack.load(folder) as model, serve_thread(model) as server:
        found = server.choices("/embed", prompt=encoded, modality="image")
        assert_close([each["array"] for each in found], [features(reference, i) for i in images])
        (long,) = server.choices("/embed", prompt="the cat sat " * 30)
        ids = model.tokenizer("the cat sat " * 30, truncation=True, max_length=24)["input_ids"]
        assert_close(long["array"], features(reference, ids))
        assert long["truncated"]
        for prompt in (str(path), f"{server.url}/health", [1, 2]):
            status, reply = server.ask("/embed", {"prompt": prompt, "modality": "image"})
            assert (status, "opens no path" in reply["message"]) == (400, True)


def test_a_job_reads_files_beside_its_input(tmp_path):
    (reference, folder), (image,) = clip(), pictures(1)
    exif = Image.Exif()
    exif[0x0112] = 3  # The picture is stored upside down.
    (tmp_path / "a.png").write_bytes(png(image.rotate(180), exif=exif))
    (tmp_path / "in.csv").write_text("file\nabsent.png\na.png\n")
    flags = "--image-column", "file", "--skip-invalid", "-o", tmp_path / "out.jsonl"
    run("embed", folder, tmp_path / "in.csv", *flags)
    bad, good = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert "no file" in bad["embedding"]["error"]
    assert_close(good["embedding"]["vector"], features(reference, image))
