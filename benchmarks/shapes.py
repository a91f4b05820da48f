"""Write models that have a real model's shape and random weights: good for timing kernels, and for nothing else.

python benchmarks/shapes.py llama-3.2-1b Q4_K_M VOCABULARY.gguf OUTPUT.gguf
python benchmarks/shapes.py qwen3-30b-a3b Q4_0 VOCABULARY.gguf OUTPUT.gguf --layers 4
python benchmarks/shapes.py recurrentgemma-2b TOKENIZER.json OUTPUT_FOLDER
"""

import argparse
import json
import shutil
import sys
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from published import MODELS, Model

from canter.checkpoint.gguf_file import TYPE_NAMES, read_gguf
from canter.quant import FORMATS
from canter.quant.decode import decode

SPREAD = 0.02  # the weights' standard deviation, about that of trained ones
DISTINCT = 65_521  # blocks in a tile; a prime, so that rows differ
MIXES = ("Q4_0", "Q4_K_M", "MXFP4_MOE")  # as llama-quantize makes them; any other format is given to every matrix
NARROW = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # for rows that are not whole blocks of 256
TYPES = {name: number for number, name in TYPE_NAMES.items()}  # the gguf package lacks the newest
NEVER_QUANTIZED = (
    "ffn_gate_inp",
    "ssm_conv1d",
    "ssm_a",
    "ssm_d",
    "ssm_norm",
    "ple_conv1d",
    "shortconv.conv",
    "position_embd",
)


@cache
def random_blocks(format: str, spread: float = SPREAD) -> np.ndarray:
    """One tile of [blocks, bytes]. Tensors repeat it, since drawing and quantizing billions of weights is slow."""
    random = np.random.default_rng(0)
    with suppress(NotImplementedError, KeyError, gguf.QuantError):  # the library makes only some formats' blocks
        values = random.normal(0, spread, (DISTINCT, 32)).astype(np.float32)
        return gguf.quantize(values, gguf.GGMLQuantizationType[format])
    blocks = random.integers(0, 256, (DISTINCT, FORMATS[format].block_bytes), np.uint8)
    if format == "F8_E4M3":  # up to 0.06, whatever the spread
        return blocks % 24 | blocks & 0x80
    if format == "NVFP4":
        blocks[:, :4] = 4 if spread < 1 else 0x38  # scales of 1/128 or 1
        return blocks

    def scaled(scale: float) -> np.ndarray:
        ratios = {"d": 1.0, "dmin": FORMATS[format].highest / 2}  # for weights whose mean is zero
        for name in ratios.keys() & {field.name for field in FORMATS[format].fields}:
            _, offset = FORMATS[format].locate(name)
            blocks[:, offset : offset + 2] = np.array([scale * ratios[name]], np.float16).view(np.uint8)
        if format == "IQ1_M":  # its scale is the top nibbles of its last four pairs of bytes
            nibbles = np.float16(scale).view(np.uint16) >> np.arange(0, 16, 4) & 0xF
            blocks[:, -7::2] = blocks[:, -7::2] & 0xF | nibbles << 4
        return blocks

    return scaled(spread / decode(FORMATS[format], scaled(1.0)).std())


def choose_format(mix: str, model: Model, name: str, shape: tuple[int, ...]) -> str:
    """The main rules of llama-quantize, without its exceptions for single architectures."""
    *block, kind = name.removesuffix(".weight").split(".", 2)
    if len(shape) == 1 or name.endswith(".bias") or kind in NEVER_QUANTIZED:
        return "F32"
    if kind == "per_layer_model_proj":
        return "BF16"
    if mix not in MIXES:
        return mix
    if mix == "MXFP4_MOE":
        return "MXFP4" if len(shape) == 3 else "Q8_0"
    format = mix.removesuffix("_M")
    if kind == ("token_embd" if model.tied else "output"):
        format = "Q6_K"
    elif mix == "Q4_K_M" and kind in ("attn_v", "ffn_down", "ffn_down_exps"):
        layer, eighth = int(block[1]), model.layers // 8
        if layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2:
            format = "Q6_K"
    return NARROW.get(format, format) if shape[-1] % 256 else format


def floats(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if name.endswith(("norm.weight", "norm_1.weight", "norm_2.weight", "scale.weight", ".scale", "rope_freqs.weight")):
        return np.ones(shape, np.float32)
    if name.endswith("ssm_a"):
        return np.full(shape, -0.1, np.float32)
    return random.normal(0, 0.5 if "conv" in name else SPREAD, shape).astype(np.float32)


def padded_vocabulary(path: Path, size: int) -> dict[str, Any]:
    keys = {key: value for key, value in read_gguf(path).metadata.items() if key.startswith("tokenizer.")}
    keys = {key: value.tolist() if isinstance(value, np.ndarray) else value for key, value in keys.items()}
    tokens = keys["tokenizer.ggml.tokens"]
    if len(tokens) > size:
        sys.exit(f"{path} has {len(tokens):,} tokens, and this model has room for {size:,}")
    tokens += [f"[PAD{token}]" for token in range(len(tokens), size)]
    for key, filler in (("token_type", gguf.TokenType.UNUSED.value), ("scores", 0.0)):
        if values := keys.get(f"tokenizer.ggml.{key}"):
            values += [filler] * (size - len(values))
    return keys


def write_gguf(name: str, mix: str, vocabulary: Path, output: Path, layers: int | None) -> None:
    model = replace(MODELS[name], layers=layers or MODELS[name].layers)
    writer = gguf.GGUFWriter(output, model.architecture)
    writer.add_name("Random weights")  # given Phi-3's name, llama.cpp would want its special tokens
    if file_type := getattr(gguf.LlamaFileType, f"MOSTLY_{mix}", None):
        writer.add_file_type(file_type)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    keys = {f"{model.architecture}.{key}": value for key, value in model.keys().items()}
    for key, value in (keys | padded_vocabulary(vocabulary, model.vocabulary)).items():
        if isinstance(value, np.ndarray):
            writer.add_key_value(
                key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType[value.dtype.name.upper()]
            )
            continue
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)

    tensors = {tensor: (shape, choose_format(mix, model, tensor, shape)) for tensor, shape in model.tensors().items()}
    for tensor, (shape, format) in tensors.items():
        writer.add_tensor_info(
            tensor, shape, np.dtype(np.float32), FORMATS[format].row_bytes(prod(shape)), TYPES[format]
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    for tensor, (shape, format) in tensors.items():
        if format == "F32":
            writer.write_tensor_data(floats(tensor, shape, random))
        else:
            # Were the embedding small, attention would make all rows alike, and they would choose the same experts.
            spread = 4.0 if tensor == "token_embd.weight" and "expert_count" in model.more else SPREAD
            blocks = random_blocks(format, spread).view(np.uint8)
            writer.write_tensor_data(np.resize(blocks, FORMATS[format].row_bytes(prod(shape))))
    writer.close()


def write_recurrent_gemma(tokenizer: Path, folder: Path) -> None:
    layers, width, mlp_width, heads, head_size, vocabulary = 26, 2560, 7680, 10, 256, 256_000
    config = {
        "architectures": ["RecurrentGemmaForCausalLM"],
        "model_type": "recurrent_gemma",
        "torch_dtype": "bfloat16",
        "block_types": ["recurrent", "recurrent", "attention"],
        "num_hidden_layers": layers,
        "hidden_size": width,
        "lru_width": width,
        "intermediate_size": 2 * mlp_width,
        "num_attention_heads": heads,
        "num_key_value_heads": 1,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "attention_window_size": 2048,
        "conv1d_width": 4,
        "logits_soft_cap": 30.0,
    }

    def biased(name: str, rows: int, columns: int) -> dict[str, tuple[int, ...]]:
        return {f"{name}.weight": (rows, columns), f"{name}.bias": (rows,)}

    attention = {"q_proj.weight": (width, width), **biased("o_proj", width, width)}
    attention |= {"k_proj.weight": (head_size, width), "v_proj.weight": (head_size, width)}
    recurrent = {"conv_1d.weight": (width, 1, 4), "conv_1d.bias": (width,), "rg_lru.recurrent_param": (width,)}
    for name in ("linear_x", "linear_y", "linear_out"):
        recurrent |= biased(name, width, width)
    for gate in ("rg_lru.input_gate", "rg_lru.recurrent_gate"):
        recurrent |= {f"{gate}_weight": (heads, head_size, head_size), f"{gate}_bias": (heads, head_size)}
    common = {"temporal_pre_norm.weight": (width,), "channel_pre_norm.weight": (width,)}
    common |= biased("mlp_block.gate_proj", mlp_width, width) | biased("mlp_block.up_proj", mlp_width, width)
    common |= biased("mlp_block.down_proj", width, mlp_width)
    shapes = {"model.embed_tokens.weight": (vocabulary, width), "model.final_norm.weight": (width,)}
    for layer in range(layers):
        temporal = attention if layer % 3 == 2 else recurrent
        shapes |= {f"model.layers.{layer}.temporal_block.{name}": shape for name, shape in temporal.items()}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in common.items()}

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    write_safetensors(folder / "model.safetensors", shapes)


def write_safetensors(path: Path, shapes: dict[str, tuple[int, ...]]) -> None:
    """Streamed, because the safetensors library wants every tensor in memory at once."""
    header, size = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (size, size := size + 2 * prod(shape))}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    tile = random_blocks("BF16").tobytes()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, size, len(tile)):
            file.write(tile[: size - start])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    shapes = parser.add_subparsers(required=True)
    for name in MODELS:
        shape = shapes.add_parser(name)
        shape.add_argument("mix", choices=sorted({*MIXES, *FORMATS}))
        shape.add_argument("vocabulary", type=Path, help="any GGUF; its vocabulary is padded to the model's size")
        shape.add_argument("output", type=Path)
        shape.add_argument("--layers", type=int, help="fewer than the model has, for a smaller file")
        shape.set_defaults(write=partial(write_gguf, name))
    recurrent_gemma = shapes.add_parser("recurrentgemma-2b")
    recurrent_gemma.add_argument("tokenizer", type=Path, help="any tokenizer.json")
    recurrent_gemma.add_argument("folder", type=Path)
    recurrent_gemma.set_defaults(write=write_recurrent_gemma)
    arguments = vars(parser.parse_args())
    arguments.pop("write")(**arguments)


if __name__ == "__main__":
    main()
