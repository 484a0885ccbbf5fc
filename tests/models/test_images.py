"""From an image file to the logits, against transformers' processor and model."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

from jaxllm import LLM, ConfigError
from jaxllm.lora.request import LoRARequest
from tests.matching import assert_matches, scored
from tests.pictures import Seeing, mute_image_tokens, noise, resize_with_pillow, saved, with_images
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_fp8 import alter_tensors, write_fp8
from tests.tiny_models import IMAGE_TOKENS, reference_model

PAGE = 4
# A step has room for one of Gemma's images, of 16 tokens, and for a third of Llama 4's.
LIMITS = {"block_size": PAGE, "max_num_batched_tokens": 19, "max_num_seqs": 4, "max_model_len": 256}
FAMILIES = ["gemma3", "llama4_vision"]
LONG = "Words that run on well past the window, and past a chunk of attention. "


class Scene:
    """A checkpoint, with prompts in which `@` is an image."""

    def __init__(self, family, folder, files):
        from transformers import AutoProcessor

        self.family, self.folder, self.files = family, folder, files
        self.placeholder = next(iter(IMAGE_TOKENS[family].values()))
        self.processor, self.model = AutoProcessor.from_pretrained(folder), reference_model(folder)
        self.processor.image_processor.resize = resize_with_pillow

    def engine(self, folder=None, **options):
        return LLM(folder or self.folder, dtype="float32", **LIMITS | options)

    def check(self, llm, *cases, model=None, params=None, **options):
        """Each case is a text and the letters of its images. They go in one batch."""
        prompts = [
            {
                "prompt": text.replace("@", self.placeholder),
                "multi_modal_data": {"image": [Image.open(self.files[name]) for name in names]},
            }
            for text, names in cases
        ]
        outputs = llm.generate(prompts, params or scored(12), **options)
        for prompt, output in zip(prompts, outputs, strict=True):
            inputs = self.processor(
                text=prompt["prompt"],
                images=prompt["multi_modal_data"]["image"] or None,
                return_tensors="pt",
            )
            assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
            assert_matches(output, Seeing(model or self.model, inputs))
        return outputs


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    same_bytes = rng.integers(0, 256, 8 * 32 * 3, np.uint8)
    pixels = {
        "A.png": rng.integers(0, 256, (31, 40, 3), np.uint8),
        "B.jpg": rng.integers(0, 256, (70, 18, 3), np.uint8),
        "C.png": rng.integers(0, 256, (31, 40, 3), np.uint8),
        "W.png": same_bytes.reshape(8, 32, 3),
        "T.png": same_bytes.reshape(32, 8, 3),
    }
    for name, array in pixels.items():
        Image.fromarray(array).save(folder / name)
    return {name[0]: folder / name for name in pixels}


@pytest.fixture(scope="module", params=FAMILIES)
def scene(request, tiny, files):
    return Scene(request.param, tiny(request.param, edit=mute_image_tokens), files)


@pytest.fixture(scope="module")
def engine(scene):
    with scene.engine() as llm:
        yield llm


@pytest.fixture
def llm(engine):
    assert engine.reset_prefix_cache()
    return engine


def test_no_one_and_two_images_share_a_batch(scene, llm):
    cases = [("Is @ like @?", "AB"), ("Is @ like @?", "BA"), ("Is @ like @?", "AA"), (LONG, "")]
    first, swapped, *_ = scene.check(llm, *cases, ("@", "B"))
    assert first.outputs[0].cumulative_logprob != swapped.outputs[0].cumulative_logprob


def awkward_pictures():
    """Files, each with the plain RGB picture that a person sees in it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    turned = saved(noise(24, 16), "JPEG", exif=exif)
    yield turned, Image.fromarray(np.rot90(np.asarray(Image.open(io.BytesIO(turned))), -1))
    colours, shown = np.asarray(noise(30, 20)), np.asarray(noise(30, 20, 1))[..., :1] > 127
    cut_out = Image.fromarray(np.dstack([colours, shown * np.uint8(255)]))
    yield saved(cut_out), Image.fromarray(np.where(shown, colours, 255))
    for mode, format in [("L", "PNG"), ("1", "PNG"), ("CMYK", "JPEG")]:
        data = saved(noise(30, 20).convert(mode), format)
        yield data, Image.open(io.BytesIO(data)).convert("RGB")
    for size in [(1, 1), (50, 1), (22, 3)]:
        yield saved(red := Image.new("RGB", size, "red")), red


@pytest.mark.slow
def test_awkward_files_give_the_logits_of_what_they_show(scene, llm):
    text = f"See {scene.placeholder} here"
    for data, plain in awkward_pictures():
        [output] = llm.generate(with_images(text, Image.open(io.BytesIO(data))), scored(4))
        inputs = scene.processor(text=text, images=[plain], return_tensors="pt")
        assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert_matches(output, Seeing(scene.model, inputs))


@pytest.mark.parametrize("lead", [0, 9, 70])
def test_chunks_and_pages_would_end_inside_images(scene, llm, lead):
    case = (f"{LONG[:lead]}@ and @", "AB")
    scene.check(llm, case, params=scored(12, prompt_logprobs=1))
    [again] = scene.check(llm, case)
    assert again.num_cached_tokens > lead + 16


def test_a_cached_prefix_never_ends_inside_an_image_that_sees_itself(scene, llm):
    scene.check(llm, ("Look: @ What is it?", "A"))
    [output] = scene.check(llm, ("Look: @", "A"))
    ids, cached = output.prompt_token_ids, output.num_cached_tokens
    is_inside = ids[cached - 1] == ids[cached] == scene.model.config.image_token_id
    assert cached > 0 and not (is_inside and scene.family == "gemma3")


def test_the_prefix_cache_knows_its_images(scene, llm):
    text = "Some words first. @ And some after it."
    outputs = [scene.check(llm, (text, name))[0] for name in "ACAWT"]
    image = outputs[0].prompt_token_ids.index(scene.model.config.image_token_id)
    reused = [output.num_cached_tokens > image for output in outputs]
    assert reused == [False, False, True, False, False]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_draft_model_that_sees_no_image_changes_no_answer(tiny, files, family):
    # Tied, it would repeat its last token whatever it saw, and no guess would be wrong.
    scene = Scene(family, tiny(family, edit=mute_image_tokens, tie_word_embeddings=False), files)
    draft = {"model": str(scene.folder), "num_speculative_tokens": 3}
    with scene.engine(speculative_config=draft, batch_invariant=True) as llm:
        scene.check(llm, ("Is @ like @?", "AB"), (LONG, ""))
        stats = llm._client.stats()
    assert 0 < stats.num_accepted_tokens < stats.num_draft_tokens


def test_a_tile_is_encoded_once(scene, llm, monkeypatch):
    from jaxllm.runtime.compile.programs import Programs

    counts, encodings = [], Programs.encodings
    monkeypatch.setattr(
        Programs,
        "encodings",
        lambda self, tiles: counts.append(len(tiles)) or encodings(self, tiles),
    )
    scene.check(llm, ("One @", "A"))
    assert sum(counts) == {"gemma3": 1, "llama4_vision": 5}[scene.family]
    counts.clear()
    scene.check(llm, ("Another @", "A"))
    assert counts and not any(counts)


@pytest.mark.slow
def test_images_after_preemption(scene):
    cases = [(f"{number} @", name) for number, name in enumerate("ABC")]
    with scene.engine(max_model_len=100, num_gpu_blocks_override=13) as llm:
        scene.check(llm, *cases, params=scored({"gemma3": 70, "llama4_vision": 40}[scene.family]))
        assert llm._client.stats().num_preemptions


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "sharded"), [(4, True), (1, False)])
def test_with_an_adapter_and_tensor_parallelism(scene, tmp_path, devices, sharded):
    targets = r".*language_model.*\.(q_proj|v_proj|o_proj|up_proj|down_proj)"
    folder = write_adapter(
        tmp_path, scene.folder, target_modules=targets, exclude_modules=".*experts.*"
    )
    adapted, cases = reference_with_adapter(scene.folder, folder), [("@ or @", "AB"), (LONG, "")]
    lora = {"enable_lora": True, "fully_sharded_loras": sharded}
    with scene.engine(tensor_parallel_size=devices, **lora) as llm:
        scene.check(llm, *cases)
        scene.check(llm, *cases, model=adapted, lora_request=LoRARequest("a", 1, str(folder)))


@pytest.mark.slow
def test_an_adapter_of_the_text_model_suits_the_one_with_a_tower(tiny, files, tmp_path):
    scene = Scene("gemma3", tiny("gemma3", edit=mute_image_tokens), files)
    folder = write_adapter(tmp_path / "text", tiny("gemma3_text"))
    renamed = shutil.copytree(folder, tmp_path / "renamed")  # peft itself would leave it unused
    file = renamed / "adapter_model.safetensors"
    tensors = load_file(file).items()
    save_file({k.replace(".layers.", ".language_model.layers."): v for k, v in tensors}, file)
    adapted = reference_with_adapter(scene.folder, renamed)
    with scene.engine(enable_lora=True) as llm:
        [plain] = scene.check(llm, ("See @", "A"))
        request = LoRARequest("text", 1, str(folder))
        [output] = scene.check(llm, ("See @", "A"), model=adapted, lora_request=request)
    assert output.outputs[0].token_ids != plain.outputs[0].token_ids


@pytest.mark.parametrize("layout", ["published", "in memory"])
@pytest.mark.slow
def test_gemma_in_both_layouts_of_names(tiny, files, tmp_path, layout):
    scene = Scene("gemma3", tiny("gemma3", edit=mute_image_tokens), files)
    folder = shutil.copytree(scene.folder, tmp_path / "model")
    tensors = {name: tensor.clone() for name, tensor in scene.model.state_dict().items()}
    if layout == "published":
        del tensors["lm_head.weight"]
        for new, old in [
            ("model.language_model.", "language_model.model."),
            ("model.vision_tower.", "vision_tower.vision_model."),
            ("model.multi_modal", "multi_modal"),
        ]:
            tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
    alter_tensors(folder, lambda stored: dict.fromkeys(stored) | tensors)
    with scene.engine(folder) as llm:
        scene.check(llm, ("See @", "A"))


@pytest.mark.slow
@pytest.mark.parametrize("ignore", [("re:.*vision", "re:.*modal"), ()], ids=["exempt", "widened"])
def test_a_tower_beside_fp8_weights(tiny, files, tmp_path, ignore):
    scene = Scene("llama4_vision", tiny("llama4_vision", edit=mute_image_tokens), files)
    ignore = (*ignore, "re:.*lm_head", "re:.*router")
    quantized = write_fp8(scene.folder, tmp_path, "channel", None, ignore=ignore)
    with scene.engine(quantized.folder, tensor_parallel_size=2, enable_expert_parallel=True) as llm:
        scene.check(llm, ("See @", "A"), model=quantized.dequantized)


@pytest.mark.slow
def test_bfloat16_stays_close(scene):
    [exact, rounded] = [
        np.array(
            [[row[token].logprob for token in sorted(row)] for row in output.prompt_logprobs[1:]]
        )
        for dtype in ("float32", "bfloat16")
        for output in _scored_in(scene, dtype)
    ]
    assert 0 < np.median(abs(exact - rounded)) < 0.05


def _scored_in(scene, dtype):
    images = {"image": Image.open(scene.files["A"])}
    prompt = {"prompt": f"{scene.placeholder}{LONG}", "multi_modal_data": images}
    with LLM(scene.folder, dtype=dtype, **LIMITS) as llm:
        return llm.generate(prompt, scored(1, prompt_logprobs=0))


def test_a_convolution_with_its_channels_last_is_refused(tiny, tmp_path):
    def turned(tensors):
        [name] = [name for name in tensors if name.endswith("patch_embedding.weight")]
        return {name: tensors[name].permute(0, 2, 3, 1).contiguous()}

    alter_tensors(folder := shutil.copytree(tiny("gemma3"), tmp_path / "model"), turned)
    with pytest.raises(ConfigError, match=r"patch_embedding.* has the shape \[36, 2, 2, 3\]"):
        LLM(folder, max_model_len=64)


def test_a_step_too_small_for_an_image_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"16 tokens of an image.*--limit-mm-per-prompt"):
        LLM(tiny("gemma3"), max_num_batched_tokens=15, max_model_len=64)
