import pytest

from strata_jax import StrataError
from strata_jax.text import parse_ids, read_prompt_file


@pytest.mark.parametrize(
    ("bom", "encoding"),
    [("", "utf-8"), *(("\ufeff", each) for each in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"))],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, bom, newline):
    for text in ("Hi", "Grüße 😀\n\n  two\n", "一个问题。\n", "Привет, мир"):
        (tmp_path / "prompt").write_bytes((bom + text.replace("\n", newline)).encode(encoding))
        assert read_prompt_file(tmp_path / "prompt") == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("café au lait".encode("cp1252"), "byte 3 is not valid UTF-8"),
        (b"\xff\xfea\x00b", "not valid UTF-16"),
        (b"GGUF\x03\0\0\0\0\0\0\0", "control characters"),
        ("Привет".encode("utf-16-le"), "control characters"),
        ("一个".encode("utf-16-le"), "control characters"),  # as good a text in the other byte order
        ("一个问题。\n".encode("utf-16-be"), "control characters"),
        (None, "No such file"),
    ],
)
def test_an_unreadable_file_is_named(tmp_path, data, cause):
    if data:
        (tmp_path / "prompt").write_bytes(data)
    with pytest.raises(StrataError, match=f"prompt file .*prompt: .*{cause}"):
        read_prompt_file(tmp_path / "prompt")


@pytest.mark.parametrize("text", ["1,20,3", "1 20\t3", "[1, 20, 3]", "\ufeff[[1,\r\n 20,\n 3,]]\n", "(1,\u00a020, 3)"])
def test_ids(text):
    assert parse_ids(text) == [1, 20, 3]


@pytest.mark.parametrize("field", ["-2", "1.5", "x", "1_000", "1;2", "²", "9" * 30, ""])
def test_what_is_not_an_id_is_quoted(field):
    with pytest.raises(StrataError, match=repr(field)):
        parse_ids(f"7, {field}" if field else "")


@pytest.mark.parametrize("text", ["1,,3", ",2", "[ , 2]"])
def test_a_gap_in_the_list_is_refused(text):
    with pytest.raises(StrataError, match="a token id is missing"):
        parse_ids(text)
