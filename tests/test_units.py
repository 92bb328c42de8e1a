import pytest

from tightfit.errors import BadInput
from tightfit.units import GiB, MiB, parse_duration, parse_size, parse_tokens


@pytest.mark.parametrize(
    ("text", "size"),
    [
        *((text, 6 * GiB) for text in ("6G", "6g", "6GB", "6 GiB", " 6144M ", "6442450944")),
        ("1.5G", 1536 * MiB),
        (".5G", 512 * MiB),
    ],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "G", "6", "0G", "-1G", "1,5G", "nan", "1e3M", "6Gb/s"])
def test_nonsense_sizes(text):
    with pytest.raises(BadInput):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [("100k", 102_400), ("100K", 102_400), ("1.5k", 1536), ("200,000", 200_000), ("1m", 2**20)],
)
def test_tokens(text, tokens):
    assert parse_tokens(text) == tokens


@pytest.mark.parametrize("text", ["", "-1", "100.000", "1,5k", "4G", "9999999999"])
def test_nonsense_tokens(text):
    with pytest.raises(BadInput):
        parse_tokens(text)


def test_durations():
    assert [parse_duration(text) for text in ("90", "2s", "10 min", "1.5H")] == [90, 2, 600, 5400]
    for text in ("0", "-1", "5ms", "", "1d"):
        with pytest.raises(BadInput, match="Write it like 90s"):
            parse_duration(text)
