"""Only models/ knows the families, and the page on adding one shows real code."""

import ast
import re
from pathlib import Path

from jaxllm.models.families import FAMILIES

ROOT = Path(__file__).parents[2]
# These follow a model's other files, which any family may carry.
CHAT_FORMATS = (
    *("frontend/chat/", "frontend/tools/", "frontend/choose_format"),
    *("frontend/mistral/", "frontend/deepseek/"),
)
IMAGE_PROCESSORS = ("frontend/images/",)
TOKENIZER_FORMATS = (
    "frontend/tokenizer/",
    "config/tokenizer_settings.py",
    "checkpoints/convert.py",
)
ALLOWED = tuple(
    f"jaxllm/{path}" for path in ("models/", *CHAT_FORMATS, *IMAGE_PROCESSORS, *TOKENIZER_FORMATS)
)
# vLLM names some formats after a family, as sentence-transformers does a file. These list them.
FLAG_VALUES = re.compile('"(mistral|deepseek_v32|gpt_oss_mxfp4|sentence_bert_config.json)"')
FLAG_LISTS = (
    "cli/vllm_table.py",
    "config/files.py",
    "config/options.py",
    "config/quantization.py",
    "types/neutral.py",
)
STEMS = {re.match("[a-z]+", model_type)[0] for model_type in FAMILIES}


def families_named(source):
    """In identifiers, imports and strings. Prose and hub ids may give a model as an example."""
    texts = [
        value
        for node in ast.walk(ast.parse(source))
        for _, value in ast.iter_fields(node)
        if isinstance(value, str) and not re.search(r"[\s/]", value)
    ]
    words = {word.lower() for text in texts for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", text)}
    return words & STEMS


def source_of(file):
    source = file.read_text()
    return FLAG_VALUES.sub('""', source) if file.as_posix().endswith(FLAG_LISTS) else source


def test_the_search_finds_names_in_code_and_not_in_prose():
    source = "from x.llama import GemmaBlock\nif kind == 'qwen3': OLMO_2 = 'As in Mistral.'"
    assert families_named(source) == {"llama", "gemma", "qwen", "olmo"}


def test_nothing_outside_models_names_a_family():
    files = [*ROOT.glob("jaxllm/**/*.py"), *ROOT.glob("pallas_kernels/**/*.py")]
    found = {
        name: named
        for file in files
        if not (name := file.relative_to(ROOT).as_posix()).startswith(ALLOWED)
        and (named := families_named(source_of(file)))
    }
    assert files and not found


def test_the_example_on_adding_a_family_is_olmos_code():
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/adding-a-family.md").read_text(), re.S
    )
    source = (ROOT / "jaxllm/models/families/olmo.py").read_text()
    assert examples and all(example in source for example in examples)
