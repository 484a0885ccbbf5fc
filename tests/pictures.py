"""Pictures in the forms that people send them, and the reference's view of them."""

import base64
import io
from types import SimpleNamespace

import numpy as np
from PIL import Image

PLACEHOLDERS = {"gemma3": "<start_of_image>", "llama4_vision": "<|image|>"}
_NOT_PASSED = ("input_ids", "attention_mask", "video_metadata", "num_soft_tokens_per_image")


def noise(width, height, seed=0):
    rng = np.random.default_rng([seed, width, height])
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def movie(count, width=34, height=22, rate=8, codec="libx264", format="mp4", **options):
    """A video file's bytes. Every frame is other noise."""
    import av

    file = io.BytesIO()
    with av.open(file, "w", format, options) as container:
        stream = container.add_stream(codec, rate, width=width, height=height)
        encoder = stream.codec_context
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else encoder.codec.video_formats[0].name
        for index in range(count):
            container.mux(stream.encode(av.VideoFrame.from_image(noise(width, height, index))))
        container.mux(stream.encode())
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def url_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def with_images(prompt, images, **mm_processor_kwargs):
    key = "prompt" if isinstance(prompt, str) else "prompt_token_ids"
    extras = {"multi_modal_data": {"image": images}, "mm_processor_kwargs": mm_processor_kwargs}
    return {key: prompt} | extras


def processor_of(folder):
    """With Gemma 3's image processor that resizes with Pillow. Llama 4 has no such one."""
    from transformers import AutoProcessor, Gemma3ImageProcessorPil, Gemma3Processor

    processor = AutoProcessor.from_pretrained(folder)
    if isinstance(processor, Gemma3Processor):
        processor.image_processor = Gemma3ImageProcessorPil.from_pretrained(folder)
    return processor


def resize_with_pillow(image, size, resample, **_):
    """transformers has two back ends, which round differently. Llama 4 has only the other."""
    import torch
    from transformers.image_transforms import resize

    shape = (size.height, size.width)
    each = [
        resize(one.numpy(), shape, resample, input_data_format="channels_first") for one in image
    ]
    return torch.from_numpy(np.stack(each))


def pillow_processor(folder):
    """transformers' processor for a tower of any shape, resizing frames with Pillow as well."""
    import torch
    from transformers import AutoImageProcessor, AutoProcessor

    processor = AutoProcessor.from_pretrained(folder)
    processor.image_processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
    processor.tokenizer.pad_token = processor.tokenizer.eos_token  # Gemma 4's wants one
    if videos := getattr(processor, "video_processor", None):

        def resize(given=None, *arguments, **options):
            given = options.pop("videos", given)
            height, width = with_torchvision(given, *arguments, **options).shape[-2:]
            size = SimpleNamespace(height=height, width=width)
            return torch.stack([resize_with_pillow(one, size, videos.resample) for one in given])

        with_torchvision, videos.resize = videos.resize, resize
    return processor


class Seeing:
    """A model that is given the same images with any longer list of tokens."""

    device = "cpu"

    def __init__(self, model, inputs):
        self.model, self.inputs = model, inputs

    def __call__(self, ids):
        import torch

        extras = {k: v for k, v in self.inputs.items() if k not in _NOT_PASSED}
        for key, value in extras.items():
            if key.startswith("pixel_values"):
                extras[key] = value.float()
            elif key.endswith("token_type_ids"):
                extras[key] = torch.nn.functional.pad(value, (0, ids.numel() - value.numel()))
        return self.model(ids, **extras)


def mute_image_tokens(model):
    """An `edit`: transformers would take one that is generated for part of an image."""
    model.get_output_embeddings().weight[259:] = 0
