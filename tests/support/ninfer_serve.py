"""A fake of ninfer-serve v1.5: its command line, its memory check and its start.

It shares no code with tightfit, and is as strict as the real one. `FakeNinfer` sets it up.
"""

import json
import struct
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))
from ninfer_http import Server, append

PUBLISHED_WEIGHTS = 12_455_583_744 + 278_744_064
SWITCHES = "--lm-head-draft --vision --embedding-host --no-cuda-graph --no-prefix-reuse"
SWITCHES += " --no-thinking"
# The default, and then the range or the choices.
VALUED = {
    **dict.fromkeys(("--api-key", "--model-id", "--request-log-jsonl"), (None, None)),
    "--host": ("127.0.0.1", ["127.0.0.1"]),
    "--port": (8080, range(1, 65536)),
    "--max-context": (8192, range(1, 262_145)),
    "--kv-capacity": (None, range(1, 2**31)),
    "--kv-dtype": ("bf16", ["bf16", "int8", "q4"]),
    "--spec": (None, ["mtp"]),
    "--draft-tokens": (0, range(1, 6)),
    "--prefill-chunk": (1024, range(16, 2**31, 16)),
    "--vision-max-tokens": (0, range(32_769)),
    "--max-concurrency": (1, range(1, 9)),
    "--max-pending-requests": (16, range(1, 2**31)),
    "--pending-timeout-ms": (30_000, range(1, 2**31)),
    "--default-max-tokens": (8192, range(1, 2**31)),
    "--default-thinking-budget": (None, range(1, 2**31)),
    "--prefix-checkpoint-policy": ("stable-turn", ["stable-turn", "rolling-tool"]),
    **dict.fromkeys(("--device", "--seed", "--top-k"), (None, range(2**32))),
    **dict.fromkeys(("--temperature", "--top-p", "--min-p"), (None, None)),
    **dict.fromkeys(("--presence-penalty", "--frequency-penalty"), (None, None)),
}
USAGE = "usage: ninfer-serve <model.ninfer> " + " ".join(
    [f"[{flag} {'|'.join(a) if isinstance(a, list) else 'N'}]" for flag, (_, a) in VALUED.items()]
    + [f"[{flag}]" for flag in SWITCHES.split()]
)


def say(level, message):
    stamp = time.strftime("%Y-%m-%d %H:%M:%S.000")
    print(f"[{stamp}] [{level}] ninfer-serve: {message}", file=sys.stderr, flush=True)


def die(message):
    say("error", message)
    sys.exit(USAGE)


def parse(words):
    options = {flag: default for flag, (default, _) in VALUED.items()}
    options |= dict.fromkeys(SWITCHES.split(), False)
    words = iter(words)
    for flag in words:
        if flag in SWITCHES.split():
            options[flag] = True
            continue
        if flag not in VALUED:
            die(f"unknown argument: {flag}")
        value, allowed = next(words, None) or die(f"{flag} needs a value"), VALUED[flag][1]
        if isinstance(allowed, range):
            value = int(value) if value.isdigit() else -1
        if allowed is not None and value not in allowed:
            die(f"invalid {flag[2:]}: {value}")
        options[flag] = value
    context = options["--max-context"]
    options["--kv-capacity"] = capacity = options["--kv-capacity"] or context
    if not context <= capacity <= -(-context // 64) * 64 * options["--max-concurrency"]:
        die("--kv-capacity must lie between one context and all of them")
    if bool(options["--spec"]) != bool(options["--draft-tokens"]):
        die("--spec requires --draft-tokens")
    return options


def reservation(options):
    drafts, lanes = options["--draft-tokens"], options["--max-concurrency"]
    context, graphs = options["--max-context"], not options["--no-cuda-graph"]
    vision = options["--vision"] and (options["--vision-max-tokens"] or min(context, 32_768))
    page = 64 * {"q4": 1088, "int8": 2112, "bf16": 4096}[options["--kv-dtype"]]
    pages = -(-options["--kv-capacity"] // 64) * (17 if drafts else 16)
    lane = 153_944_064 + 3_155_200 + (drafts - 3) * 500_000 + (page if drafts > 1 else 0)
    if drafts:
        lane += (drafts + 1) * (1_787_904 if graphs else 74_496)
    if graphs:
        lane += 85_983_232 if drafts and context > 4096 else 12_582_912
    workspace = max(options["--prefill-chunk"] * (135_768 if vision else 135_752), vision * 67_745)
    return pages * page + lanes * lane + workspace + vision * 10_240


def read_model(path, options):
    with Path(path).open("rb") as file:
        if file.read(8) != b"NINFER\0\2":
            die("artifact magic is not NInfer v2")
        header = json.loads(file.read(*struct.unpack("<Q", file.read(8))))
    loaded = {
        "text/token_embedding": not options["--embedding-host"],
        "text/draft_head": options["--lm-head-draft"],
        "text/layers": True,
        "mtp/layer": options["--spec"],
    }
    weights = sum(each["bytes"] for each in header["objects"] if loaded.get(each["name"]))
    return header["identity"]["model_id"], weights


def main(folder, model, *words):
    config = json.loads((folder / "config.json").read_bytes())
    if model == "--help":
        return print(config.get("usage", USAGE))
    options, record = parse(words), folder / "launches.jsonl"
    model_id, weights = read_model(model, options)
    number = len(record.read_bytes().splitlines()) if record.exists() else 0
    needed = reservation(options)
    append(record, {"arguments": [model, *words], "options": options, "reservation": needed})
    server = Server(folder, config, options, options["--model-id"] or model_id)  # binds first
    free = PUBLISHED_WEIGHTS + config["available"][min(number, len(config["available"]) - 1)]
    if number < len(config["errors"]):
        die(config["errors"][number])
    if weights > free:
        die(
            f"model weights require {weights} bytes of device memory, but only {free} bytes are "
            "free before loading weights"
        )
    if needed > free - weights:
        die(
            f"requested Engine runtime reservation requires {needed} bytes, but only "
            f"{free - weights} bytes are available for runtime capacity"
        )
    time.sleep(config.get("load_seconds", 0))
    say("info", "model loaded in 0.01 s")
    memory = {"runtime_reservation_bytes": needed, "available_after_weights_bytes": free - weights}
    server.log("server_start", memory=memory)
    say("info", f"listening on http://127.0.0.1:{options['--port']}")
    return server.serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
