import sys

import pytest

from support.command import serving, tightfit
from tightfit.engine.failures import diagnose
from tightfit.units import MiB


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("allocating 1401.75 MiB on device 0: cudaMalloc failed: out of memory", "out-of-vram"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", "out-of-vram"),
        ("CUDA error: out of memory", "out-of-vram"),
        ("error loading model: unable to allocate Vulkan0 buffer", "out-of-vram"),
        ("error loading model: unable to allocate CPU_REPACK buffer", "out-of-ram"),
        ("what():  Resource temporarily unavailable", "out-of-ram"),
        ("libgomp: Thread creation failed: Resource temporarily unavailable", "out-of-ram"),
        ("RuntimeError: can't start new thread", "out-of-ram"),
        (
            "CUDA error: no kernel image is available for execution on the device",
            "wrong-cuda-build",
        ),
        ("error loading model: missing tensor 'blk.40.ssm_conv1d.weight'", "engine-too-old"),
        ("check_tensor_dims: tensor 'blk.0.ssm_beta.weight' not found", "engine-too-old"),
        ("data is not within the file bounds, model is corrupted or incomplete", "bad-model-file"),
        ("quantized V cache was requested, but this requires Flash Attention", "bad-cache-type"),
        ("error: invalid argument: --no-mmap", "removed-flag"),
    ],
)
def test_a_log_line_names_the_cause(line, code):
    failure = diagnose(["0.00.100.200 I loading model", f"0.01.100.200 E {line}", "exiting"], -11)
    assert failure.code == code
    assert f"It said: {line}\n" in str(failure)


def test_a_silent_death_is_named_by_its_status():
    assert [diagnose([], status).code for status in (-9, -4, 0xC000001D, 3)] == [
        *("killed", "unsupported-cpu", "unsupported-cpu", "unknown")
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers mmap only on Linux")
def test_a_real_allocation_failure_is_planned_around(granite):
    """The limit is one that the probe does not see."""
    import resource

    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (1400 * MiB, 1400 * MiB))

    with serving(granite, "--context", "1k", preexec_fn=limit) as server:
        answer = server.complete("The capital of France is", temperature=0, n_predict=2).json()
    assert "ran out of RAM. Planning again" in server.printed
    assert "Paris" in answer["content"]


def test_a_program_that_is_no_llama_server(tiny):
    done = tightfit("plan", tiny, "--engine", sys.executable)
    assert done.returncode == 2
    assert "does not answer --help as a llama-server" in done.stderr


def test_mtp_drafts_by_default_with_and_without_the_pager(tiny_mtp):
    for flags in ((), ("--expert-cache", "1M")):
        with serving(tiny_mtp, "--context", "1k", *flags) as server:
            assert server.complete("a").json()["timings"]["draft_n"] > 0
            assert bool(server.status()["pager"]) == bool(flags)
