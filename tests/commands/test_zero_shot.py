import string

import numpy as np
import open_clip
import pytest
import torch
from torch.nn import functional as F

import tmask_cache as tc
from tests import worlds
from tests.backbones.tiny import MEAN, STD, TEXT, VISION, scrambled
from tests.export.clips import scored_clips
from tests.finetune.networks.tiny import images, tiny_clip
from tmask_cache.commands.zero_shot_prompts import class_prompts
from tmask_cache.report.methods import gather
from tmask_cache.runs.predictions import vectors

CPU = tc.Compute(device="cpu")
CLASSES = ["sitting_still", "EatingSnack", "get-up"]


def extract(world, folder, **settings):
    world.extract(backbone=str(folder), sampling="spread", storage="float16", **settings)


def short_clips(world, run):
    """The clips of ten frames: their saved logits, and their four frames."""
    world.extract(backbone="pixels", sampling="spread")
    saved, cache = run.predictions(), tc.open_cache(next(world.workspace.glob("caches/pixels-*")))
    rows = [(place, row) for place, row in enumerate(saved.to_pylist()) if row["end_frame"] - row["start_frame"] == 10]
    # Such a clip is its video's last.
    pixels = [cache.pixels(row["video"], cache.frames(row["video"])[-4:]) for _, row in rows]
    return vectors(saved, "logits")[[place for place, _ in rows]], images(torch.as_tensor(np.stack(pixels)))


def test_it_gives_open_clips_logits_as_a_run_that_other_commands_take(fresh_world, tmp_path):
    world, model = fresh_world, tiny_clip(tmp_path / "clip", worlds.SIZE, 14)
    extract(world, tmp_path / "clip")
    shown = world.json("zero-shot", "--backbone", tmp_path / "clip", "--device", "cpu")
    run = tc.load_run(shown["run"])
    found, frames = short_clips(world, run)
    texts = model.encode_text(open_clip.tokenize([f"a photo of a person {name}." for name in run.classes]), True)
    videos = F.normalize(model.encode_image(frames).unflatten(0, (-1, 4)).mean(1))
    np.testing.assert_allclose(found, model.logit_scale.exp() * videos @ texts.T, atol=0.01)
    clips, logits = scored_clips(world, run)
    shipped = tc.load_model(tc.export_model(run, tmp_path / "model.safetensors").file)
    np.testing.assert_allclose(shipped(clips), logits, atol=0.02)
    (listed,) = world.json("zero-shot", "--backbone", tmp_path / "clip", "--device", "cpu", "--split", "all")["runs"]
    assert listed["run"] == shown["run"] and {row["kind"] for row in tc.results(world.workspace)} == {"zero-shot"}

    assert world.json("evaluate", run.name, "--device", "cpu")["test"]["views"] == shown["test"]["views"]
    assert run.name in world.cli("list").stdout and world.cli("verify").exit_code == 0
    assert world.train(probe="linear").settings["keep_epoch"] == "last"
    (tmp_path / "mine.txt").write_text("someone {}\n")
    other = tc.score_zero_shot(tc.ZeroShotSettings(prompts=tmp_path / "mine.txt"), world.workspace, CPU)
    assert other.name != run.name
    methods = gather([tc.load_run(folder) for folder in world.workspace.glob("runs/*")])
    assert [method.name[:22] for method in methods] == ["Linear", "Zero-shot", "Zero-shot(prompts=mine"]
    assert not any("epochs" in method.setup for method in methods)

    extract(world, tmp_path / "clip", layer=2)
    with pytest.raises(tc.UserError, match="holds layer 2, and text can be compared with the last"):
        tc.score_zero_shot(tc.ZeroShotSettings(layer=2), world.workspace, CPU)


def test_it_gives_transformers_logits_with_several_prompts_for_a_class(fresh_world, tmp_path):
    import transformers

    world, folder = fresh_world, tmp_path / "clip"
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {word: number for number, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    text = TEXT | {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION | {"image_size": worlds.SIZE})
    model = scrambled(transformers.CLIPModel(config)).requires_grad_(False)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(f'{{"image_mean": {MEAN}, "image_std": {STD}}}')
    extract(world, folder)
    with pytest.raises(tc.UserError, match="no text side"):
        tc.score_zero_shot(None, world.workspace, CPU)

    tokeniser = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    tokeniser.save_pretrained(folder)
    (tmp_path / "p.csv").write_text("label,prompt\nright,to the {}\nblink,a lamp\nleft,west\nleft,going back\n")
    run = tc.score_zero_shot(tc.ZeroShotSettings(prompts=tmp_path / "p.csv"), world.workspace, CPU)
    found, frames = short_clips(world, run)
    words = tokeniser(["a lamp", "west", "going back", "to the right"], padding=True, return_tensors="pt")
    texts = model(**words, pixel_values=frames[:1]).text_embeds
    texts = F.normalize(torch.stack([texts[0], texts[1] + texts[2], texts[3]]))
    videos = model.visual_projection(model.vision_model(frames).pooler_output).unflatten(0, (-1, 4)).mean(1)
    np.testing.assert_allclose(found, model.logit_scale.exp() * F.normalize(videos) @ texts.T, atol=2e-3)


def test_a_backbone_without_text_is_refused_as_such_at_any_layer(fresh_world, tmp_path):
    world = fresh_world
    extract(world, worlds.tiny_backbone(tmp_path / "deeper", blocks=2), layer=1)
    result = world.cli("zero-shot")
    assert result.exit_code == 1 and "has no text side" in result.stderr and "clip-vit-b16" in result.stderr
    assert not list(world.workspace.glob("runs/*"))


def test_class_names_read_as_words():
    names = [prompts[0].removeprefix("a photo of a person ") for prompts in class_prompts(None, CLASSES, CLASSES)]
    assert names == ["sitting still.", "eating snack.", "get up."]


@pytest.mark.parametrize(
    "text",
    [
        'label,prompt\nsitting_still,"calm, seated"\nEatingSnack,food\nEatingSnack,{} now\nget-up,rising\n',
        "\ufeffMy prompts;\r\n\r\nPrompt ; Class\r\nrising;Get up\r\n{} now;eating snack\r\n;\r\nfood;EatingSnack\r\n"
        "calm, seated;SITTING STILL\r\nnot trained on;rare\r\n",
    ],
)
def test_a_table_of_prompts_as_people_save_it(text, tmp_path):
    (tmp_path / "p.csv").write_text(text, newline="")
    found = class_prompts(tmp_path / "p.csv", CLASSES, [*CLASSES, "rare"])
    assert found == [["calm, seated"], ["eating snack now", "food"], ["rising"]]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("label,prompt\nget-up,rising\n", "no prompt for sitting_still, EatingSnack"),
        ("label,prompt\ngot-up,rising\n", "row 2.*'got-up'.*one of the labels"),
        ("label,prompt\nget-up,\n", "row 2.*empty cell"),
        ("a driver {}\n\na driver at rest\n", "row 3.*for the class name in every line"),
        ("\n", "holds no prompts"),
    ],
)
def test_faulty_prompts_are_refused(text, said, tmp_path):
    (tmp_path / "p.txt").write_text(text)
    with pytest.raises(tc.UserError, match=said):
        class_prompts(tmp_path / "p.txt", CLASSES, CLASSES)
