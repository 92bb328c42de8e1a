import pytest

from tightfit.errors import BadInput
from tightfit.machine.file import read_machine
from tightfit.units import GiB, MiB

TEXT = """
name = "我的 PC"
os = "windows"
ram = "32GiB"
ram_bandwidth = "42GB/s"
cores = 6

[[gpu]]
name = "Intel(R) UHD Graphics 630"
vram = "16G"

[[gpu]]
name = "NVIDIA GeForce GTX 1060"
vram = "6144MiB"
compute_capability = 6.1
"""


def read(folder, text, encoding="utf-8"):
    (folder / "pc.toml").write_bytes(text.encode(encoding))
    return read_machine(folder / "pc.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_it_reads_however_an_editor_saved_it(tmp_path, encoding, newline):
    machine = read(tmp_path, TEXT.replace("\n", newline), encoding)
    assert (machine.name, machine.ram_bandwidth) == ("我的 PC", 42e9)
    assert machine.ram_available == 28 * GiB
    (gpu,) = machine.gpus
    assert (gpu.vram, gpu.vram_used, gpu.compute_capability) == (6 * GiB, 700 * MiB, (6, 1))


@pytest.mark.parametrize(
    "link",
    [
        "4.0 x8",
        "4x8",
        "PCIe 4.0 x8",
        "pcie4 X8",
        "PCI-E Gen 4 \u00d78",
        "x8 4.0",
        "Gen3 x16",
        "15.76GB/s",
    ],
)
def test_a_link_is_read_as_people_write_it(tmp_path, link):
    (gpu,) = read(tmp_path, f'{TEXT}link = "{link}"').gpus
    assert gpu.link == pytest.approx(15.76e9)


def test_only_performance_cores_count(tmp_path):
    machine = read(tmp_path, f"performance_cores = 2{TEXT}")
    assert (machine.cores, machine.all_cores) == (2, 6)


def test_wsl2_gets_half_the_ram_unless_told(tmp_path):
    text = TEXT.replace("windows", "WSL2")
    assert read(tmp_path, text).ram_available == 15 * GiB
    assert read(tmp_path, f'ram_available = "24G"{text}').ram_available == 24 * GiB


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('ram = "32GiB"', "ram = 32", "ram: '32' would mean 32 bytes"),
        ('ram = "32GiB"', "ram = 32GiB", "not valid TOML"),
        ('ram = "32GiB"', "", "ram is missing"),
        ("cores", "Cores", "Did you mean cores?"),
        ("cores = 6", "cores = 6.5", "not a whole number"),
        ("cores = 6", 'cores = 6\nram_available = "40G"', "more than ram"),
        ("cores = 6", "cores = 6\nversion = 2", "newer tightfit"),
        ("42GB/s", "42Gb/s", "not a bandwidth"),
        ("compute_capability = 6.1", 'link = "x16"', "link: 'x16' is not one link"),
        ("compute_capability = 6.1", 'link = "x16 4.0 @ x8 1.1"', "is not one link"),
        ("compute_capability = 6.1", 'link = "40Gbps"', "not a bandwidth"),
        ("cores = 6", "cores = 6\nperformance_cores = 8", "more than cores"),
        ("windows", "plan9", "not one of linux"),
        ("compute_capability", "cores", "'cores' is not a key that belongs there"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    with pytest.raises(BadInput, match=rf"pc\.toml.*{message}"):
        read(tmp_path, TEXT.replace(old, new))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cores = 6", "a = " + "[" * 5000 + "]" * 5000, "nested too deeply"),
        ("cores = 6", "a = " + "{b=" * 5000 + "1" + "}" * 5000, "nested too deeply"),
        ("cores = 6", "cores = " + "9" * 5000, "too many digits"),
        ("cores = 6", "cores = 0x" + "f" * 5000, "one short value"),
        ("cores = 6", "cores" + ".a" * 499 + " = 1", "one short value"),
        ("cores = 6", "a." * 20_000 + "a = 1", "dots in line"),
        ("cores = 6", "a" * 50_000 + " = 1", "not a key"),
        ("cores = 6", "# a\n" * 50_000, "more than 131,072"),
        ("32GiB", "9" * 5000 + "G", "at most 120"),
        ("32GiB", "99999999GiB", "no machine has"),
        ("32GiB", "1KiB", "no machine has"),
        ("42GB/s", "0.000000001GB/s", "no machine moves"),
        ("我的 PC", "a\\u001b[2J", "one line"),
        ("cores = 6", "cores = 6\n" + '[[gpu]]\nvram = "8G"\n' * 999, "16 at most"),
    ],
    ids=lambda text: text[:20],
)
def test_an_absurd_file_gets_one_short_line(tmp_path, old, new, message):
    with pytest.raises(BadInput, match=message) as refused:
        read(tmp_path, TEXT.replace(old, new))
    assert str(refused.value).isprintable()
    assert len(str(refused.value)) < len(str(tmp_path)) + 400


def test_wide_spaces_and_joined_emoji_are_text(tmp_path):
    emoji = "\N{WOMAN}\N{ZERO WIDTH JOINER}\N{PERSONAL COMPUTER}"
    text = TEXT.replace("我的 PC", f"我的\N{IDEOGRAPHIC SPACE}{emoji}")
    machine = read(tmp_path, text.replace("32GiB", "32\N{NO-BREAK SPACE}GiB"))
    assert (machine.name, machine.ram) == (f"我的 {emoji}", 32 * GiB)
