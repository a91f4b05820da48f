"""Make the tiny embedders and rerankers. It needs sentence-transformers and llama.cpp's source.

python -m tests.tiny.make_encoders PATH_TO_LLAMA_CPP [NAME ...]
"""

import io
import json
import shutil
import string
import sys

import numpy as np
import safetensors.torch
import sentence_transformers
import sentencepiece
import tokenizers
import torch
import transformers
from sentencepiece import sentencepiece_model_pb2
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tests.tiny.encoders import CONTEXT, EMBEDDERS, HERE, QUERY, RERANKERS, STORY, TEXTS, TOO_LONG
from tests.tiny.make import randomize, write_json

SHAPE = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
XLM = {"model_type": "xlm-roberta", "max_position_embeddings": CONTEXT + 2, "type_vocab_size": 1, "pad_token_id": 1}
DECODER = {"num_key_value_heads": 1, "head_dim": 32, "tie_word_embeddings": True}
NOMIC = {
    "n_positions": 8192, "max_trained_positions": 2048, "activation_function": "swiglu", "causal": False,
    "qkv_proj_bias": False, "mlp_fc1_bias": False, "mlp_fc2_bias": False, "prenorm": False, "rotary_emb_base": 1000,
    "rotary_emb_fraction": 1.0, "rotary_emb_interleaved": False, "rotary_emb_scale_base": None,
    "max_position_embeddings": 2048,
}  # fmt: skip
GEMMA = {
    "use_bidirectional_attention": True, "sliding_window": 12, "query_pre_attn_scalar": 32, "num_hidden_layers": 6,
    "intermediate_size": 32, "head_dim": 32, "num_key_value_heads": 1,
}  # fmt: skip
LABEL = {"id2label": {"0": "LABEL_0"}}
# Each model's class, config and pooling.
MODELS = {
    "bert": ("BertModel", {"model_type": "bert"}, "mean_tokens"),
    "bert-reranker": ("BertForSequenceClassification", {"model_type": "bert", **LABEL}, None),
    "xlm-roberta": ("XLMRobertaModel", XLM, "cls_token"),
    "xlm-roberta-reranker": ("XLMRobertaForSequenceClassification", XLM | LABEL, None),
    "nomic": ("NomicBertModel", {"model_type": "nomic_bert", **NOMIC}, "mean_tokens"),
    "embedding-gemma": ("Gemma3TextModel", {"model_type": "gemma3_text", **GEMMA}, "mean_tokens"),
    "qwen3-embedding": ("Qwen3Model", {"model_type": "qwen3", **DECODER}, "lasttoken"),
    "qwen3-reranker": ("Qwen3ForCausalLM", {"model_type": "qwen3", **DECODER, "max_position_embeddings": 512}, None),
}


def word_piece(folder):
    controls = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
    pieces = [*controls, *letters, *",.?!'灯", "the", "keep", "##er", "wind", "clock"]
    tokenizer = transformers.BertTokenizer(vocab={piece: token for token, piece in enumerate(pieces)})
    tokenizer.save_pretrained(folder)
    return len(pieces)


def unigram(folder):
    """The converter reads SentencePiece's own file, whose ids XLM-RoBERTa moves up by one."""
    (folder / "rules.tsv").write_text("9\t20\nE9\t65\n")  # a tab is a space, and é is e
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([STORY, QUERY, *TEXTS]), model_writer=(data := io.BytesIO()), vocab_size=64,
        hard_vocab_limit=False, normalization_rule_tsv=str(folder / "rules.tsv"), minloglevel=2,
    )  # fmt: skip
    (folder / "sentencepiece.bpe.model").write_bytes(data.getvalue())
    trained = sentencepiece_model_pb2.ModelProto.FromString(data.getvalue())
    controls, charsmap = ["<s>", "<pad>", "</s>", "<unk>"], trained.normalizer_spec.precompiled_charsmap
    pieces = [*((name, 0.0) for name in controls), *((each.piece, each.score) for each in trained.pieces[3:])]
    tokenizer = tokenizers.Tokenizer(models.Unigram(pieces, 3))
    tokenizer.normalizer = normalizers.Precompiled(charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    ends = [("<s>", 0), ("</s>", 2)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", ends)
    save(folder, tokenizer, controls, bos_token="<s>", eos_token="</s>", pad_token="<pad>", unk_token="<unk>")
    return len(pieces) + 1


def byte_level(folder, name):
    merges = [("y", "e"), ("ye", "s"), ("n", "o"), ("t", "h"), ("Ġ", "th"), ("Ġth", "e"), ("?", "Ċ"), ("Ġ", "a")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = tokenizers.Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    controls = ["<bos>", "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    if name in EMBEDDERS:
        single = "<bos> $A <|endoftext|>" if "gemma" in name else "$A <|endoftext|>"
        ends = [("<bos>", len(pieces)), ("<|endoftext|>", len(pieces) + 1)]
        tokenizer.post_processor = processors.TemplateProcessing(single, special_tokens=ends)
    save(folder, tokenizer, controls, bos_token="<bos>", eos_token="<|endoftext|>", pad_token="<|endoftext|>")
    return len(pieces) + len(controls)


def save(folder, tokenizer, controls, **named):
    tokenizer.add_special_tokens(controls)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", **named})


def write_modules(folder, name, pooling):
    paths = ["", "1_Pooling", *(["2_Dense", "3_Dense"] if "gemma" in name else [])]
    paths += [] if name == "nomic" else [f"{len(paths)}_Normalize"]
    types = [f"sentence_transformers.models.{path[2:] or 'Transformer'}" for path in paths]
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": types[index]} for index, path in enumerate(paths)
    ]
    write_json(folder / "modules.json", modules)
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": CONTEXT})
    write_json(folder / "config_sentence_transformers.json", {"prompts": {"query": "query: ", "document": ""}})
    (folder / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{pooling}": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 32, **flags})
    for path, inputs, outputs in [("2_Dense", 32, 64), ("3_Dense", 64, 32)] if "gemma" in name else ():
        (folder / path).mkdir()
        sizes = {"in_features": inputs, "out_features": outputs, "bias": False}
        write_json(folder / path / "config.json", sizes | {"activation_function": "torch.nn.modules.linear.Identity"})
        weights = {"linear.weight": (torch.randn(outputs, inputs) / 6).half()}
        safetensors.torch.save_file(weights, folder / path / "model.safetensors")


def convert(folder, name, architecture):
    import conversion
    import gguf

    converter = conversion.get_model_class(architecture.replace("Qwen3Model", "Qwen3ForCausalLM"))
    converter.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    if "gemma" in name or "qwen" in name:
        converter.set_vocab = converter._set_vocab_gpt2
    kind, dense = gguf.LlamaFileType.MOSTLY_F16, {"sentence_transformers_dense_modules": True}
    converter(folder, kind, folder / "model.gguf", model_name=name, **dense).write()


@torch.no_grad()
def oracle(folder, name):
    texts, floats = [*TEXTS, TOO_LONG], {"model_kwargs": {"dtype": torch.float32}}
    if name in EMBEDDERS:
        return sentence_transformers.SentenceTransformer(str(folder), **floats).encode(texts)
    if name != "qwen3-reranker":
        model = sentence_transformers.CrossEncoder(str(folder), max_length=CONTEXT, **floats)
        return model.predict([(QUERY, text) for text in texts], activation_fn=torch.nn.Identity())
    import gguf

    question = gguf.GGUFReader(folder / "model.gguf").fields["tokenizer.chat_template.rerank"].contents()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, scores = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), []
    start, end = question.replace("{query}", QUERY).split("{document}")
    for text in texts:  # as its card has it, the words that ask for the answer are never cut
        last = tokenizer.encode(end).ids
        logits = model(torch.tensor([tokenizer.encode(start + text).ids[: 512 - len(last)] + last])).logits[0, -1]
        scores.append(logits[tokenizer.token_to_id("yes")] - logits[tokenizer.token_to_id("no")])
    return np.array(scores, np.float32)


def make(name):
    (architecture, config, pooling), folder = MODELS[name], HERE / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    decoder = "gemma" in name or "qwen" in name
    size = byte_level(folder, name) if decoder else unigram(folder) if "xlm" in name else word_piece(folder)
    config = {"architectures": [architecture], "vocab_size": size, "max_position_embeddings": CONTEXT, **SHAPE} | config
    write_json(folder / "config.json", config)
    model = getattr(transformers, architecture)(transformers.AutoConfig.from_pretrained(folder))
    randomize(model)
    for weight in model.parameters() if "gemma" in name else ():  # the converter adds 1 to its norms in float16
        weight.data = (weight.data * 256).round() / 256
    model.half().save_pretrained(folder)
    write_json(folder / "config.json", json.loads((folder / "config.json").read_text()) | config)
    if pooling:
        write_modules(folder, name, pooling)
    convert(folder, name, architecture)
    for spare in ("rules.tsv", "sentencepiece.bpe.model", "generation_config.json"):
        (folder / spare).unlink(missing_ok=True)
    np.save(folder / "expected.npy", oracle(folder, name))


if __name__ == "__main__":
    llama_cpp, *names = sys.argv[1:]
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    for name in names or (*EMBEDDERS, *RERANKERS):
        make(name)
