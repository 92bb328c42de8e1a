"""The baseline: the embedded engine on its own, with mmap and otherwise at its defaults."""

import argparse
import threading

import xllamacpp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--context", type=int, required=True)
    parser.add_argument("--kv", default="f16")
    parser.add_argument("--repack", action="store_true")
    args = parser.parse_args()

    params = xllamacpp.CommonParams()
    params.model.path = args.model
    params.port = args.port
    params.n_ctx = args.context
    params.cache_type_k = params.cache_type_v = xllamacpp.ggml_type[f"GGML_TYPE_{args.kv.upper()}"]
    params.no_extra_bufts = not args.repack
    _server = xllamacpp.Server(params)
    threading.Event().wait()


if __name__ == "__main__":
    main()
