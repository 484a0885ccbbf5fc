import io
import sys

import pytest

from jaxllm.cli.inputs import Entry, read_entries, stdin_lines
from jaxllm.types.errors import ConfigError, RequestError
from jaxllm.types.sampling import SamplingParams

TEXT = "Why?\n\n  \n  café 🦒\u2028上\n"
JSON_LINES = '{"prompt": "café", "top_k": 0, "seed": null}\n\n{"id": 7, "prompt_token_ids": [1]}\n'


def pipe_in(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_and_pipes_read_alike_however_they_were_saved(
    tmp_path, monkeypatch, encoding, newline
):
    text_entries = [Entry(line=1, content="Why?"), Entry(line=4, content="  café 🦒\u2028上")]
    json_entries = [
        Entry(line=1, content="café", settings={"top_k": 0}),
        Entry(line=3, id=7, kind="prompt_token_ids", content=[1]),
    ]
    for text, expected in [(TEXT, text_entries), (JSON_LINES, json_entries)]:
        data = text.replace("\n", newline).encode(encoding)
        (tmp_path / "prompts").write_bytes(data)
        assert read_entries(str(tmp_path / "prompts")) == expected
        pipe_in(monkeypatch, data)
        assert read_entries("-") == expected
        pipe_in(monkeypatch, data)
        assert list(filter(None, stdin_lines())) == list(filter(None, text.split("\n")))


def test_a_suffix_settles_the_format(tmp_path):
    for name in ("a.txt", "a.jsonl", "a"):
        (tmp_path / name).write_text('Title\n{"prompt": "Hi"}')
    assert [e.content for e in read_entries(f"{tmp_path}/a.txt")] == ["Title", '{"prompt": "Hi"}']
    for name in ("a.jsonl", "a"):
        title, prompt = read_entries(f"{tmp_path}/{name}")
        assert "*.txt" in title.error and prompt.content == "Hi"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "cut', "one JSON object"),
        ('["prompt"]', "one JSON object"),
        ('{"id": ' + "[" * 100_000, "one JSON object"),
        (r'{"prompt": "\ud800"}', "one JSON object"),
        ('{"custom_id": "a", "url": "/v1/completions", "body": {}}', "OpenAI batch file"),
        ("{}", "exactly one of"),
        ('{"prompt": "a", "messages": []}', "exactly one of"),
        ('{"prompt": ""}', "not empty"),
        ('{"prompt": 5}', "prompt must be a string"),
        ('{"prompt": "a", "max_token": 5}', "Did you mean max_tokens?"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_fails_alone(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_text(f'{line}\n{{"prompt": "Hi"}}')
    bad, good = read_entries(f"{tmp_path}/a.jsonl")
    assert bad.line == 1 and message in bad.error
    assert good == Entry(line=2, content="Hi")


@pytest.mark.parametrize("array", [b'[\n  {\n    "prompt": "Hi"\n  }\n]', b'["Hi", "Ho"]'])
def test_a_json_array_is_not_taken_for_text(monkeypatch, array):
    pipe_in(monkeypatch, array)
    with pytest.raises(ConfigError, match="one JSON array"):
        read_entries("-")


def test_a_file_of_blank_lines_is_refused(tmp_path):
    (tmp_path / "a.txt").write_text("\n \n")
    with pytest.raises(ConfigError, match="no prompts"):
        read_entries(f"{tmp_path}/a.txt")


def settings_of(tmp_path, cells):
    (tmp_path / "a.jsonl").write_text(f'{{"prompt": "Hi", {cells}}}')
    [entry] = read_entries(f"{tmp_path}/a.jsonl")
    assert entry.error is None
    return SamplingParams(**entry.settings)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ('"max_tokens": 20.0, "n": 2.0, "seed": -7.0', {"max_tokens": 20, "n": 2, "seed": -7}),
        (
            '"max_tokens": 1E+3, "stop_token_ids": [2.0]',
            {"max_tokens": 1000, "stop_token_ids": [2]},
        ),
        ('"ignore_eos": 1.0, "detokenize": 0.0', {"ignore_eos": True, "detokenize": False}),
        ('"max_tokens": NaN, "stop": NaN, "messages": NaN', {}),
        ('"max_tokens": "", "stop": "", "messages": ""', {}),
        ('"max_tokens": "20", "top_p": "0.5"', {"max_tokens": 20, "top_p": 0.5}),
        ('"ignore_eos": "TRUE", "stop": "20"', {"ignore_eos": True, "stop": ["20"]}),
        ('"logit_bias": {"1": null, "2": 5}', {"logit_bias": {2: 5}}),
    ],
)
def test_values_from_tables_are_converted_to_their_settings_types(tmp_path, cells, expected):
    assert repr(settings_of(tmp_path, cells)) == repr(SamplingParams(**expected))


@pytest.mark.parametrize(
    "cell",
    [
        *(f'"max_tokens": {value}' for value in ("20.5", '"20.5"', '"1,000"', "Infinity", "true")),
        '"seed": 1.2345678901234568e18',  # which has lost digits
        '"top_p": "0,5"',
        '"ignore_eos": 0.5',
    ],
)
def test_an_ambiguous_value_from_a_table_is_refused(tmp_path, cell):
    with pytest.raises(RequestError, match=cell.split('"')[1]):
        settings_of(tmp_path, cell)


def test_token_ids_may_be_written_as_floats(monkeypatch):
    pipe_in(monkeypatch, b'{"prompt_token_ids": [1.0, 2.5]}')
    assert repr(read_entries("-")[0].content) == "[1, 2.5]"


@pytest.mark.parametrize("name", ["a.csv", "a.tsv"])
def test_a_table_whose_lines_are_whole_prompts_is_text(tmp_path, name):
    prompts = ["Hi, what is 1,000 + 1?", '"Hamlet", who wrote it?', "Prompt"]
    (tmp_path / name).write_text("\n".join(prompts))
    assert [entry.content for entry in read_entries(str(tmp_path / name))] == prompts


def test_a_piped_line_is_read_before_the_next_arrives(monkeypatch):
    pipe_in(monkeypatch, "Hi\ncafé\n".encode("cp1252"))
    lines = stdin_lines()
    assert (next(lines), sys.stdin.buffer.tell()) == ("Hi", 3)
    with pytest.raises(ConfigError, match="Standard input is not UTF-8"):
        next(lines)


def test_files_with_byte_order_marks_can_be_joined(monkeypatch):
    pipe_in(monkeypatch, '{"prompt": "Hi"}\n'.encode("utf-8-sig") * 2)
    assert [entry.content for entry in read_entries("-")] == ["Hi", "Hi"]


@pytest.mark.parametrize(
    ("name", "text", "cure"),
    [
        ("a.CSV", 'prompt,n\n"Hi, you",2', "to_json"),
        ("a.csv", "Prompt\nHi", "to_json"),
        ("a.csv", ",0\n0,Hi", "to_json"),
        ("a.csv", "Case id;User text\n1;Hi", "to_json"),
        ("a.csv", 'Hi\n"Hi, you"', "to_json"),
        ("a.csv", 'Hi\n"Two\nlines"', "to_json"),
        ("a.tsv", "1\tHi", "to_json"),
        ("a.xlsx", "PK\3\4\0", "to_json"),
        ("a", '{\n  "prompt": "Hi"\n}\n', "jq -c ."),
    ],
)
def test_a_table_or_indented_json_is_refused_whole(tmp_path, name, text, cure):
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=cure):
        read_entries(str(tmp_path / name))
