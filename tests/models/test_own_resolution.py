"""Images at their own resolution and videos, from the file to the logits, against transformers."""

import shutil

import pytest
from PIL import Image

from jaxllm import LLM, ConfigError, SamplingParams
from jaxllm.lora.request import LoRARequest
from tests import tiny_towers
from tests.matching import assert_matches, scored
from tests.pictures import Seeing, movie, mute_image_tokens, noise, pillow_processor
from tests.tiny_adapters import reference_with_adapter, write_adapter
from tests.tiny_fp8 import alter_tensors, write_fp8
from tests.tiny_heads import write_eagle3
from tests.tiny_models import reference_model

slow = pytest.mark.slow
FAMILIES = [pytest.param(name, marks=[slow] * (name != "qwen3_vl")) for name in tiny_towers.OUTER]
LONG = "Words that run on well past a page, and past a chunk. "
# B is shrunk and D is enlarged. W and T have the same bytes.
SIZES = {"A": (21, 14), "B": (33, 70), "C": (21, 14), "D": (3, 2), "E": (90, 5)}


class Scene:
    """A checkpoint, with prompts in which `@` is an image and `%` a video."""

    def __init__(self, family, folder, files):
        self.family, self.folder, self.files = family, folder, files
        self.marks = tiny_towers.MARKS[family]
        self.processor, self.model = pillow_processor(folder), reference_model(folder)

    def engine(self, folder=None, **options):
        # Steps are shorter than most images, unless an image's tokens see each other.
        tokens = 73 if self.family == "gemma4_vision" else 16
        limits = {"block_size": 4, "max_num_batched_tokens": tokens, "max_num_seqs": 4}
        return LLM(
            folder or self.folder, dtype="float32", **limits | {"max_model_len": 256} | options
        )

    def prompt(self, text, names):
        text = text.replace("@", self.marks["image"]).replace("%", self.marks.get("video", "%"))
        images = [self.files[name] for name in names if name.isupper()]
        videos = [self.files[name] for name in names if name.islower()]
        return {"prompt": text, "multi_modal_data": {"image": images, "video": videos}}

    def seeing(self, prompt, model=None):
        images, videos = prompt["multi_modal_data"].values()
        given = {"images": [*map(Image.open, images)] or None}
        if videos:
            from transformers.video_utils import load_video

            frames, facts = zip(
                *(load_video(str(each), backend="pyav") for each in videos), strict=True
            )
            given |= {
                "videos": [*frames],
                "video_metadata": [*facts],
                "fps": 2,
                "do_sample_frames": True,
            }
        inputs = self.processor(text=prompt["prompt"], **given, return_tensors="pt")
        return Seeing(model or self.model, inputs)

    def check(self, llm, *cases, model=None, params=None, **options):
        """Each case is a text and the letters of its files. They go in one batch."""
        prompts = [self.prompt(*case) for case in cases]
        outputs = llm.generate(prompts, params or scored(8), **options)
        for prompt, output in zip(prompts, outputs, strict=True):
            reference = self.seeing(prompt, model)
            assert output.prompt_token_ids == reference.inputs["input_ids"][0].tolist()
            assert_matches(output, reference)
        return outputs


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, same = tmp_path_factory.mktemp("media"), noise(8, 24).tobytes()
    pictures = {name: noise(*size, ord(name)) for name, size in SIZES.items()}
    pictures |= {"W": Image.frombytes("RGB", (24, 8), same), "T": noise(8, 24)}
    paths = {name: folder / f"{name}.{'jpg' if name == 'B' else 'png'}" for name in pictures}
    for name, picture in pictures.items():
        picture.save(paths[name])
    for name, data in {"m": movie(21), "n": movie(9, 10, 14, rate=3)}.items():
        paths[name] = folder / f"{name}.mp4"
        paths[name].write_bytes(data)
    return paths


def scene_of(family, tiny, files):
    # Untied, since a tied model's muted rows would also be its image tokens' embeddings.
    return Scene(family, tiny(family, edit=mute_image_tokens, tie_word_embeddings=False), files)


@pytest.fixture(scope="module", params=FAMILIES)
def scene(request, tiny, files):
    return scene_of(request.param, tiny, files)


@pytest.fixture(scope="module")
def engine(scene):
    with scene.engine() as llm:
        yield llm


@pytest.fixture
def llm(engine):
    assert engine.reset_prefix_cache()
    return engine


def test_images_of_awkward_sizes_share_a_batch_with_text(scene, llm):
    scene.check(
        llm, ("@ or @?", "DE"), ("Is @ like @?", "AB"), (LONG, ""), ("@@", "AA"), ("@", "B")
    )


def test_chunks_and_cache_hits_end_inside_and_after_images(scene, llm):
    case = (f"{LONG[:9]}@ and @ {LONG[:30]}", "BA")
    scene.check(llm, case, params=scored(8, prompt_logprobs=1))
    again, branch = scene.check(llm, case, (f"{LONG[:9]}@", "B"))
    assert again.num_cached_tokens > len(again.prompt_token_ids) - 20
    assert branch.num_cached_tokens or scene.family in ("qwen3_5_vision", "gemma4_vision")


def test_the_prefix_cache_knows_an_images_pixels_and_shape(scene, llm):
    text = "First. @ And some more words after it."
    outputs = [scene.check(llm, (text, name), params=scored(2))[0] for name in "ACAWT"]
    assert [output.num_cached_tokens > 12 for output in outputs] == [0, 0, 1, 0, 0]


def test_each_of_several_samples_has_the_positions_after_the_image(scene, llm):
    prompt = scene.prompt("See @.", "B")
    params = SamplingParams(n=3, seed=0, max_tokens=5, ignore_eos=True, logprobs=5, top_k=1)
    [output] = llm.generate(prompt, params)
    answers = output.outputs
    assert len(answers) == 3
    for answer in answers:
        output.outputs = [answer]
        assert_matches(output, scene.seeing(prompt))


def test_videos_match_alone_and_beside_images(scene, llm):
    if "video" not in scene.marks:
        pytest.skip("It takes no videos.")
    scene.check(llm, ("% What happens?", "m"), ("% @ %.", "nAn"))
    [again] = scene.check(llm, ("% What happens next?", "m"))
    assert again.num_cached_tokens or scene.family == "qwen3_5_vision"


@slow
def test_images_after_preemption(scene):
    cases = [(f"{number} @", name) for number, name in enumerate("ABC")]
    pages = 20 if scene.family.startswith("gemma") else 50
    with scene.engine(max_model_len=200, num_gpu_blocks_override=pages) as llm:
        scene.check(llm, *cases, params=scored(100))
        assert llm._client.stats().num_preemptions


@slow
@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_split_over_devices_with_and_without_an_adapter(scene, tmp_path, split):
    targets = r".*language_model.*\.(q_proj|o_proj|up_proj|down_proj)"
    folder = write_adapter(
        tmp_path, scene.folder, target_modules=targets, exclude_modules=".*experts.*"
    )
    adapted, cases = reference_with_adapter(scene.folder, folder), [("@ or @", "AB"), (LONG, "")]
    with scene.engine(**{split: 3 if "tensor" in split else 2}, enable_lora=True) as llm:
        scene.check(llm, *cases)
        scene.check(llm, *cases, model=adapted, lora_request=LoRARequest("a", 1, str(folder)))


@slow
def test_draft_tokens_have_the_positions_after_the_image(tiny, files):
    scene = scene_of("qwen3_vl", tiny, files)
    draft = {"model": str(scene.folder), "num_speculative_tokens": 3}
    with scene.engine(speculative_config=draft, batch_invariant=True) as llm:
        scene.check(llm, ("Is @ like @?", "AB"), (LONG, ""), params=scored(16))
        assert llm._client.stats().num_accepted_tokens


@slow
def test_a_heads_unread_verdicts_move_the_positions_after_the_image(tiny, files, tmp_path):
    """Sampled, so that a random head is sometimes right."""
    scene = scene_of("qwen3_vl", tiny, files)
    head = write_eagle3(tmp_path, scene.folder, eagle_aux_hidden_state_layer_ids=[0, 1, 1])
    prompt, draft = scene.prompt("Is @ like @?", "AB"), {"model": str(head)}
    params = SamplingParams(temperature=2, seed=1, max_tokens=24, ignore_eos=True, logprobs=0)
    with scene.engine(speculative_config=draft | {"num_speculative_tokens": 3}) as llm:
        [answer] = llm.generate(prompt, params)[0].outputs
        assert llm._client.stats().num_accepted_tokens
    with scene.engine() as llm:
        [plain] = llm.generate(prompt, params)[0].outputs
    assert answer.token_ids == plain.token_ids
    assert answer.cumulative_logprob == pytest.approx(plain.cumulative_logprob, abs=1e-3)


@slow
def test_stacked_experts_may_have_their_inputs_first(tiny, files, tmp_path):
    scene = scene_of("qwen3_vl_moe", tiny, files)
    ours = {k: v for k, v in scene.model.state_dict().items() if ".experts." in k}
    for name, turn in (("as published", (1, 2)), ("as in memory", (1, 1))):
        folder = shutil.copytree(scene.folder, tmp_path / name)
        stacks = {k: v.transpose(*turn).contiguous() for k, v in ours.items()}
        alter_tensors(folder, lambda _, stacks=stacks: stacks)
        with scene.engine(folder) as llm:
            scene.check(llm, ("See @", "A"))


@slow
@pytest.mark.parametrize("family", ["qwen2_5_vl", "ministral3_vision"])
def test_a_tower_beside_fp8_weights(tiny, files, tmp_path, family):
    scene = scene_of(family, tiny, files)
    ignore = ("re:.*vis", "re:.*modal", "re:.*lm_head")
    quantized = write_fp8(scene.folder, tmp_path, "channel", None, ignore=ignore)
    with scene.engine(quantized.folder) as llm:
        scene.check(llm, ("See @", "A"), model=quantized.dequantized)


@slow
def test_no_size_of_image_compiles_anything_after_the_warm_up(tiny, files, monkeypatch):
    import jax

    monkeypatch.setattr("jaxllm.runtime.start.wants_warm_up", lambda *_: True)
    scene, compiled = scene_of("qwen2_5_vl", tiny, files), []

    def note(event, _, **__):
        compiled.extend([event] * ("compile" in event))

    with scene.engine() as llm:
        monkeypatch.setattr("jaxllm.runtime.compile.programs.Programs.trace", None)
        jax.monitoring.register_event_duration_secs_listener(note)
        try:
            llm.generate([scene.prompt("@", name) for name in SIZES] + [scene.prompt("%", "m")])
        finally:
            jax.monitoring.unregister_event_duration_listener(note)
    assert not compiled


@slow
def test_the_language_model_alone_needs_no_tower_in_its_checkpoint(tiny, files, tmp_path):
    scene = scene_of("qwen3_vl", tiny, files)
    folder = shutil.copytree(scene.folder, tmp_path / "model")
    alter_tensors(folder, lambda stored: {name: None for name in stored if "visual" in name})
    with pytest.raises(ConfigError, match="no vision tower: pass --language-model-only"):
        scene.engine(folder)
    with scene.engine(folder, language_model_only=True, pipeline_parallel_size=4) as llm:
        scene.check(llm, (LONG, ""))


def test_layers_that_take_deep_stack_features_are_not_split_among_stages(tiny):
    with pytest.raises(ConfigError, match=r"take features of images need one stage.*at most 3"):
        LLM(tiny("qwen3_vl"), pipeline_parallel_size=4)
