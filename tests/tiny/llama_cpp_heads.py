"""A draft head's logits as llama.cpp computes them, through its shared library. It needs cffi and a C preprocessor."""

import re
import subprocess
import tempfile
from pathlib import Path

import cffi
import numpy as np

from tests.tiny import VOCABULARY
from tests.tiny.heads import FIRST_GUESSES, HEAD_TOKENS

NO_TOKEN = -1


class LlamaCpp:
    def __init__(self, source, binaries):
        self._binaries, self._ffi = Path(binaries), cffi.FFI()
        with tempfile.TemporaryDirectory() as empty:  # cffi knows the standard types, and cannot parse their headers
            for name in ("stddef", "stdint", "stdio", "stdbool"):
                Path(empty, f"{name}.h").touch()
            command = ["cpp", "-P", "-nostdinc", "-undef", f"-I{empty}", f"-I{source}/ggml/include"]
            header = subprocess.check_output([*command, f"{source}/include/llama.h"], text=True)
        header = re.sub(r"sizeof\(.*?\)", "4", header)  # cffi lacks it, and only ggml_tensor, unused here, needs it
        self._ffi.cdef(header, override=True)
        self._library = self._ffi.dlopen(str(self._binaries / "libllama.so"))

    def guesses(self, target_file, head_file):
        """First guesses follow the target's hidden states, and later ones the head's own."""
        llama = self._library
        target = self._open(target_file, self._ffi.NULL)
        head = self._open(head_file, target)
        model = llama.llama_get_model(head)
        count = llama.llama_model_target_layer_ids_n(model)
        layers = [llama.llama_model_target_layer_ids(model)[index] for index in range(count)]  # only EAGLE-3 has any
        for layer in layers:
            llama.llama_set_embeddings_layer_inp(target, layer, True)
        give = llama.llama_batch_ext_set_embd_token if layers else llama.llama_batch_ext_set_embd_state

        logits = []
        for position, token in enumerate(HEAD_TOKENS[1:]):
            if position < FIRST_GUESSES:
                hidden = self._step(target, position, HEAD_TOKENS[position])
                if layers:  # a row with no token runs the head's fusion of those layers' inputs
                    inputs = [llama.llama_get_embeddings_layer_inp(target, layer)[0 : len(hidden)] for layer in layers]
                    hidden = self._step(head, position, NO_TOKEN, [value for row in inputs for value in row])
            hidden = self._step(head, position, token, hidden, give)
            logits.append(list(llama.llama_get_logits(head)[0:VOCABULARY]))
        return np.array(logits, np.float16)

    def _open(self, file, target):
        """From a float32 copy, since llama.cpp rounds the activations that meet bfloat16 weights."""
        llama = self._library
        loading = llama.llama_model_default_params()
        loading.load_mtp = True
        with tempfile.TemporaryDirectory() as scratch:
            copy = f"{scratch}/model.gguf"
            subprocess.run([self._binaries / "llama-quantize", file, copy, "F32"], check=True, capture_output=True)
            model = llama.llama_model_load_from_file(copy.encode(), loading)
        options = llama.llama_context_default_params()
        options.n_threads = options.n_threads_batch = 1
        options.type_k = options.type_v = llama.GGML_TYPE_F32
        options.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
        options.ctx_other = target
        if target and llama.llama_model_n_layer_nextn(model):
            options.ctx_type = llama.LLAMA_CONTEXT_TYPE_MTP
        context = llama.llama_init_from_model(model, options)
        llama.llama_set_embeddings_nextn(context, True, bool(target))
        return context

    def _step(self, context, position, token, values=(), give=None):
        """Runs one row, and returns the hidden state that it leaves for a head."""
        llama, ffi = self._library, self._ffi
        batch, floats = llama.llama_batch_ext_init(context), ffi.new("float[]", list(values))
        row = floats, 1, len(values)
        if token == NO_TOKEN:
            llama.llama_batch_ext_add_embd(batch, 0, row)
        else:
            llama.llama_batch_ext_add_token(batch, 0, token)
            if give:
                give(batch, 0, row)
        llama.llama_batch_ext_set_pos(batch, 0, [position])
        llama.llama_batch_ext_set_output_logits(batch, 0, True)
        kind = llama.LLAMA_PROCESS_TYPE_ENCODE if token == NO_TOKEN else llama.LLAMA_PROCESS_TYPE_DECODE
        assert llama.llama_process(context, kind, batch) == 0
        llama.llama_batch_ext_free(batch)
        width = llama.llama_model_n_embd(llama.llama_get_model(context))
        return list(llama.llama_get_embeddings_nextn(context)[0:width])
