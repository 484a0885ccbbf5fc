import pytest

from jaxllm.config.text import decode_text, read_text
from jaxllm.types.errors import ConfigError

TEXT = "Why?\n\né 长颈鹿 🦒\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_saved_forms_read_alike(encoding, mark):
    for newline in ("\n", "\r\n", "\r", "\r\r\n"):
        assert decode_text((mark + TEXT.replace("\n", newline)).encode(encoding), "file") == TEXT
    assert decode_text(mark.encode(encoding), "file") == ""


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\r\ncafé".encode("cp1252"), r"prompts is not UTF-8 text \(line 2\)"),
        (b"\xef\xbb\xbfone\ntwo\n\xe9", r"prompts is not UTF-8 text \(line 3\)"),
        ("one\n\ud800x".encode("utf-16", "surrogatepass"), r"not UTF-16-LE text \(line 2\)"),
        ("one".encode("utf-16")[:-1], "prompts is not UTF-16"),
        (b"PK\x03\x04\x14\x00\x00", "prompts holds NUL bytes"),
    ],
)
def test_other_bytes_are_refused(data, message):
    with pytest.raises(ConfigError, match=message):
        decode_text(data, "prompts")


def test_unreadable_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"absent\.txt: No such file"):
        read_text(tmp_path / "absent.txt")
    with pytest.raises(ConfigError, match="Is a directory"):
        read_text(tmp_path)
