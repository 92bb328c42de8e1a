"""Generated histories get an answer through each API, on real models' templates.

`tools/check_templates.py` runs the same checks with more seeds, templates and engines.
"""

from zlib import crc32

import pytest

from support import models
from support.command import serving
from support.template_faults import SERVING_FLAGS, Keeps, check_history, what_it_keeps

pytestmark = pytest.mark.slow

TEMPLATES = {
    "Qwen3.5-4B": Keeps.QUESTION,
    "Qwen3-Coder": Keeps.ALL,
    "openai-gpt-oss-120b": Keeps.QUESTION,
    "google-gemma-4-31B-it": Keeps.QUESTION,
    "GLM-4.7-Flash": Keeps.QUESTION,
    "deepseek-ai-DeepSeek-V3.1": Keeps.ALL,
    "deepseek-ai-DeepSeek-V3.2": Keeps.QUESTION,
    "deepseek-ai-DeepSeek-V4": Keeps.ALL,
    "Mistral-Small-3.2-24B-Instruct-2506": Keeps.NOTHING,
    "mistralai-Mistral-Nemo-Instruct-2407": Keeps.NOTHING,
    "mistralai-Ministral-3-14B-Reasoning-2512": Keeps.ALL,
    "unsloth-mistral-Devstral-Small-2507": Keeps.ALL,
}
WITH_VISION = ("Qwen3.5-4B", "google-gemma-4-31B-it", "Mistral-Small-3.2-24B-Instruct-2506")
HISTORIES = 15


@pytest.fixture
def check(silent, templates, request):
    first = crc32(request.node.name.encode()) % 10_000  # so that each test has its own histories

    def check(name, *flags):
        template = "--chat-template-file", templates / f"{name}.jinja"
        with serving(silent, *SERVING_FLAGS, *template, *flags) as server:
            assert what_it_keeps(server) is TEMPLATES[name]
            for seed in range(first, first + HISTORIES):
                check_history(server, seed, TEMPLATES[name])

    return check


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_history_is_answered_shown_whole_and_keeps_its_start(check, name):
    check(name)


@pytest.mark.parametrize("name", WITH_VISION)
def test_every_picture_reaches_a_model_that_sees(check, name, tmp_path):
    check(name, "--mmproj", models.projector(tmp_path / "projector.gguf", 128))


def test_an_older_engine_is_probed_for_its_own_rules(check, llama_server):
    check("Qwen3.5-4B", "--engine", llama_server, "--vram", "0")
