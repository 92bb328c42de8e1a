"""The baseline: the embedded engine on its own, at its defaults, with the whole model in RAM."""

import argparse
import threading

import xllamacpp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--context", type=int, required=True)
    parser.add_argument("--kv", default="f16")
    parser.add_argument("--slot-save-path", default="")
    parser.add_argument("--mmap", action="store_true", help="map the file, and do not repack it")
    args = parser.parse_args()

    params = xllamacpp.CommonParams()
    params.model.path = args.model
    params.port = args.port
    params.n_ctx = args.context
    params.cache_type_k = params.cache_type_v = xllamacpp.ggml_type[f"GGML_TYPE_{args.kv.upper()}"]
    params.slot_save_path = args.slot_save_path
    params.no_extra_bufts = args.mmap
    if not args.mmap:  # beside the repacked copy, the OS would drop parts of a mapped file
        params.load_mode = xllamacpp.llama_load_mode.LLAMA_LOAD_MODE_NONE
    _server = xllamacpp.Server(params)
    threading.Event().wait()


if __name__ == "__main__":
    main()
