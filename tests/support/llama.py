"""The embedded engine's C interface, for scripts that need its logits or its insides.

Attaching cannot be undone, so those scripts run in processes of their own.
"""

import ctypes
import json
import os
import subprocess
import sys
from ctypes import c_bool, c_char_p, c_int32, c_void_p
from pathlib import Path

import numpy as np
import xllamacpp

from tightfit.native import library

ENGINE = xllamacpp.xllamacpp.__file__


def in_own_process(function, *arguments, job):
    """Calls a test module's function, whose attach() gets `job`. JSON carries what it returns."""
    code = (
        f"import json, sys; sys.path += {[entry for entry in sys.path if entry]!r}\n"
        f"from {function.__module__} import {function.__name__} as function\n"
        "print('\\n' + json.dumps(function(*json.loads(sys.argv[1]))))"
    )
    command = [sys.executable, "-c", code, json.dumps(arguments, default=str)]
    try:
        done = subprocess.run(command, env=os.environ | job.environment, capture_output=True)
    finally:
        job.close()
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
    return json.loads(done.stdout.splitlines()[-1])


def attach():
    """Contexts that exist already keep the engine's own arithmetic."""
    assert library.attach(library.symbols_of(ENGINE))


def call(name, *arguments, returns=c_void_p):
    function = ctypes.CDLL(ENGINE)[name]
    function.restype = returns
    result = function(*arguments)
    return c_void_p(result) if returns is c_void_p else result


# As in the pinned build's llama.h. Room is left for the fields that follow.
class ModelParams(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_byte * 74),
        ("repack", c_bool),
        ("after", c_void_p * 32),
    )


class ContextParams(ctypes.Structure):
    _fields_ = (
        ("context", c_int32),
        ("batch", c_int32),
        ("ubatch", c_int32),
        ("sequences_and_outputs", c_int32 * 4),
        ("threads", c_int32),
        ("batch_threads", c_int32),
        ("types", c_int32 * 4),
        ("flash_attention", c_int32),
        ("after", c_void_p * 64),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        ("count", c_int32),
        ("tokens", c_void_p),
        ("defaults", c_void_p * 4),
        ("wants_logits", c_char_p),
    )


class Model:
    def __init__(self, path, repack=False):
        params = call("llama_model_default_params", returns=ModelParams)
        assert params.repack, "llama_model_params has changed"
        params.repack = repack
        self.handle = call("llama_model_load_from_file", os.fsencode(Path(path)), params)
        assert self.handle
        self._vocabulary = call("llama_model_get_vocab", self.handle)
        self.words = call("llama_vocab_n_tokens", self._vocabulary, returns=c_int32)

    def tokenize(self, text):
        data = text.encode()
        tokens = (c_int32 * len(data))()
        arguments = self._vocabulary, data, len(data), tokens, len(data), True, False
        return tokens[: call("llama_tokenize", *arguments, returns=c_int32)]


class Context:
    def __init__(self, model, tokens=256, flash_attention=True):
        params = call("llama_context_default_params", returns=ContextParams)
        defaults = params.ubatch, params.threads, params.flash_attention
        assert defaults == (512, 4, -1), "llama_context_params has changed"
        params.context, params.flash_attention = tokens, flash_attention
        params.threads = params.batch_threads = 1  # more would spin while other tests run
        self._words = model.words
        self._handle = call("llama_init_from_model", model.handle, params)
        assert self._handle

    def logits(self, tokens):
        """Appends the tokens, and returns a row for each."""
        array = np.array(tokens, np.int32)
        batch = Batch(len(array), array.ctypes.data, wants_logits=b"\1" * len(array))
        assert call("llama_decode", self._handle, batch, returns=c_int32) == 0
        rows = call("llama_get_logits", self._handle, returns=ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(rows, (len(array), self._words)).copy()
