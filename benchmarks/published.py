"""The sizes of published models, as the keys and tensors of their GGUFs."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool
    more: dict[str, Any] = field(default_factory=dict)  # other keys, less the architecture's prefix

    def keys(self) -> dict[str, Any]:
        kv_heads = [0 if self.recurrent(layer) else self.kv_heads for layer in range(self.layers)]
        return {
            "block_count": self.layers,
            "context_length": 131_072,
            "embedding_length": self.width,
            "feed_forward_length": self.mlp_width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": kv_heads if "shortconv.l_cache" in self.more else self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_epsilon" if self.architecture == "gpt2" else "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.dimension_count": self.head_size,
            "rope.freq_base": 500_000.0,
        } | self.more

    def recurrent(self, layer: int) -> bool:
        if self.architecture == "lfm2":
            return layer not in (2, 5, 8, 10, 12, 14)
        if self.architecture == "lfm2moe":
            return layer not in (2, 6, 10, 14, 18, 21)
        return "ssm.inner_size" in self.more and layer % 4 != 3

    def tensors(self) -> Shapes:
        last_norm = "token_embd_norm" if self.architecture.startswith("lfm2") else "output_norm"
        shapes = {"token_embd.weight": (self.vocabulary, self.width), f"{last_norm}.weight": (self.width,)}
        if not self.tied:
            shapes["output.weight"] = (self.vocabulary, self.width)
        for layer in range(self.layers):
            for name, shape in (self._norms() | self._mixer(layer) | self._mlp(layer)).items():
                suffix = "" if name.endswith(("ssm_a", "ssm_d", ".bias")) else ".weight"
                shapes[f"blk.{layer}.{name}{suffix}"] = shape
        if self.architecture == "llama":
            shapes["rope_freqs.weight"] = (self.head_size // 2,)
        if self.architecture == "gpt2":
            shapes |= {
                name.replace("weight", "bias"): shape[:1] for name, shape in shapes.items() if "embd" not in name
            }
            shapes["position_embd.weight"] = (self.more["context_length"], self.width)
        return shapes

    def _norms(self) -> Shapes:
        names = [
            "attn_norm",
            "post_attention_norm" if self.architecture.startswith(("qwen35", "qwen3next")) else "ffn_norm",
        ]
        if self.architecture.startswith(("gemma", "lfm3")):
            names += ["post_attention_norm", "post_ffw_norm"]
        return dict.fromkeys(names, (self.width,))

    def _mixer(self, layer: int) -> Shapes:
        if self.recurrent(layer):
            return self._convolution() if "shortconv.l_cache" in self.more else self._delta_net()
        return self._latent_attention() if self.architecture == "deepseek2" else self._attention()

    def _attention(self) -> Shapes:
        width, queries, keys = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        shapes = {"attn_output": (width, queries)}
        if self.architecture in ("phi3", "gpt2"):
            return shapes | {"attn_qkv": (queries + 2 * keys, width)}
        gates = queries if "ssm.inner_size" in self.more else 0
        shapes |= {"attn_q": (queries + gates, width), "attn_k": (keys, width), "attn_v": (keys, width)}
        if self.architecture == "olmoe":
            shapes |= {"attn_q_norm": (queries,), "attn_k_norm": (keys,)}
        elif self.architecture not in ("llama", "mistral3", "gemma2"):
            shapes |= {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
        return shapes

    def _latent_attention(self) -> Shapes:
        rank, query_rank, key_size, value_size = (
            self.more[f"attention.{key}"]
            for key in ("kv_lora_rank", "q_lora_rank", "key_length_mla", "value_length_mla")
        )
        shapes = {
            "attn_kv_a_mqa": (self.head_size, self.width),
            "attn_kv_a_norm": (rank,),
            "attn_k_b": (self.heads, rank, key_size - self.more["rope.dimension_count"]),
            "attn_v_b": (self.heads, value_size, rank),
            "attn_output": (self.width, self.heads * value_size),
        }
        if not query_rank:
            return shapes | {"attn_q": (self.heads * key_size, self.width)}
        shapes |= {"attn_q_a": (query_rank, self.width), "attn_q_a_norm": (query_rank,)}
        return shapes | {"attn_q_b": (self.heads * key_size, query_rank)}

    def _convolution(self) -> Shapes:
        return {
            "shortconv.in_proj": (3 * self.width, self.width),
            "shortconv.conv": (self.width, self.more["shortconv.l_cache"]),
            "shortconv.out_proj": (self.width, self.width),
        }

    def _delta_net(self) -> Shapes:
        """In the split layout, which both peers read."""
        values, heads = self.more["ssm.inner_size"], self.more["ssm.time_step_rank"]
        together = 2 * self.more["ssm.group_count"] * self.more["ssm.state_size"] + values
        return {
            "attn_qkv": (together, self.width),
            "attn_gate": (values, self.width),
            "ssm_conv1d": (together, self.more["ssm.conv_kernel"]),
            "ssm_alpha": (heads, self.width),
            "ssm_beta": (heads, self.width),
            "ssm_a": (heads,),
            "ssm_dt.bias": (heads,),
            "ssm_norm": (values // heads,),
            "ssm_out": (self.width, values),
        }

    def _mlp(self, layer: int) -> Shapes:
        def gated(suffix: str, hidden: int, *experts: int) -> Shapes:
            up, down = (*experts, hidden, self.width), (*experts, self.width, hidden)
            return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}

        if self.architecture in ("phi3", "gpt2"):
            outputs = self.mlp_width * (2 if self.architecture == "phi3" else 1)
            return {"ffn_up": (outputs, self.width), "ffn_down": (self.width, self.mlp_width)}
        if "expert_count" not in self.more or layer < self.more.get("leading_dense_block_count", 0):
            return gated("", self.mlp_width)
        count, hidden = self.more["expert_count"], self.more["expert_feed_forward_length"]
        shapes = {"ffn_gate_inp": (count, self.width)} | gated("_exps", hidden, count)
        if "expert_shared_feed_forward_length" in self.more:
            shapes |= gated("_shexp", self.more["expert_shared_feed_forward_length"])
            shapes["ffn_gate_inp_shexp"] = (self.width,)
        if self.architecture == "lfm2moe":
            shapes["exp_probs_b.bias"] = (count,)
        if self.architecture == "deepseek2":
            shapes |= gated("_shexp", hidden * self.more["expert_shared_count"]) | {"exp_probs_b.bias": (count,)}
        return shapes


@dataclass(frozen=True)
class Qwen4(Model):
    """Its config is unpublished. The indexer and the mixers have transformers' defaults, and the table is cut down."""

    head_rows: int = 100_003  # of each of the n-gram table's 16 heads; the model has about 10 million

    def keys(self) -> dict[str, Any]:
        return super().keys() | {
            "hyper_connection.count": 4,
            "hyper_connection.low_rank": 320,
            "attention.indexer.head_count": 4,
            "attention.indexer.key_length": 256,
            "attention.indexer.top_k": 2048,
            "attention.compress_ratios": [0 if self.recurrent(layer) else 4 for layer in range(self.layers)],
            "embedding_length_per_layer_input": self.width // 16,
            "ple.layers": [min(1, self.layers - 1)],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": 8,
            "ple.conv_kernel": 4,
            "ple.eos_token_id": 248_044,
            "ple.layer_multipliers": np.array([23_703_573_157_769, 20_109_073_645_365, 8_052_911_324_071], np.uint64),
            "ple.head_offsets": np.arange(16, dtype=np.uint64) * self.head_rows,
            "ple.head_vocab_sizes": np.full(16, self.head_rows, np.uint64),
        }

    def tensors(self) -> Shapes:
        streams, [layer] = 4 * self.width, self.keys()["ple.layers"]
        more = self._stream_mixer("output_hc") | {"per_layer_token_embd": (16 * self.head_rows, self.width // 16)}
        memory = {"key": (streams, self.width), "value": (self.width, self.width), "conv1d": (streams, 4)}
        memory |= dict.fromkeys(("norm_key", "norm_query", "norm_conv"), (streams,))
        more |= {f"blk.{layer}.ple_{name}": shape for name, shape in memory.items()}
        shapes = super().tensors() | {f"{name}.weight": shape for name, shape in more.items()}
        del shapes["output_norm.weight"]
        return shapes

    def _stream_mixer(self, name: str) -> Shapes:
        streams = 4 * self.width
        return {f"{name}_norm": (streams,), f"{name}_down": (320, streams), f"{name}_up": (streams, 320)}

    def _norms(self) -> Shapes:
        injections = dict.fromkeys(("hc_attn_inject", "hc_ffn_inject"), (4, 4 * self.width))
        return self._stream_mixer("hc_attn") | self._stream_mixer("hc_ffn") | injections

    def _attention(self) -> Shapes:
        indexer = {"q_proj": (4 * 256, self.width), "k_proj": (256, self.width), "q_norm": (256,), "k_norm": (256,)}
        return super()._attention() | {f"indexer.{name}": shape for name, shape in indexer.items()}


class Qwen3Next(Model):
    def keys(self) -> dict[str, Any]:
        return {key: value for key, value in super().keys().items() if key != "rope.dimension_sections"}

    def _delta_net(self) -> Shapes:
        shapes = super()._delta_net()
        (heads, width), _ = shapes.pop("ssm_beta"), shapes.pop("ssm_alpha")
        return shapes | {"ssm_ba": (2 * heads, width)}


class Lfm3(Model):
    def keys(self) -> dict[str, Any]:
        slides = [layer % 4 == 0 and layer > 0 for layer in range(self.layers)]
        return super().keys() | {"attention.sliding_window_pattern": slides, "rope.freq_base_swa": 10_000.0}

    def recurrent(self, layer: int) -> bool:
        return layer % 2 == 1 or layer == 0

    def tensors(self) -> Shapes:
        return super().tensors() | {"rope_freqs.weight": (self.head_size // 2,)}

    def _attention(self) -> Shapes:
        return super()._attention() | {"attn_gate": (self.heads, self.width)}


@dataclass(frozen=True)
class MambaHybrid(Model):
    """In `pattern`, M is Mamba2, * is attention and any other letter an MLP. Granite has an MLP in every layer."""

    pattern: str = ""

    def keys(self) -> dict[str, Any]:
        kinds, keys = self.pattern[: self.layers], super().keys()
        keys["attention.head_count_kv"] = [self.kv_heads * (kind == "*") for kind in kinds]
        if self.architecture != "granitehybrid":
            keys["feed_forward_length"] = [self.mlp_width * (kind not in "M*") for kind in kinds]
        return keys | {"attention.layer_norm_epsilon": 1e-5, "rope.scaling.finetuned": False}

    def _norms(self) -> Shapes:
        return super()._norms() if self.architecture == "granitehybrid" else {"attn_norm": (self.width,)}

    def _mixer(self, layer: int) -> Shapes:
        if self.pattern[layer] == "*":
            queries, keys = (self.heads * self.head_size, self.width), (self.kv_heads * self.head_size, self.width)
            return {"attn_q": queries, "attn_k": keys, "attn_v": keys, "attn_output": queries[::-1]}
        if self.pattern[layer] != "M":
            return {}
        values, heads, groups = (self.more[f"ssm.{key}"] for key in ("inner_size", "time_step_rank", "group_count"))
        together = values + 2 * groups * self.more["ssm.state_size"]
        return {
            "ssm_in": (values + together + heads, self.width),
            "ssm_conv1d": (together, self.more["ssm.conv_kernel"]),
            "ssm_conv1d.bias": (together,),
            "ssm_dt.bias": (heads,),
            "ssm_a": (heads, 1),
            "ssm_d": (heads, 1),
            "ssm_norm": (groups, values // groups),
            "ssm_out": (self.width, values),
        }

    def _mlp(self, layer: int) -> Shapes:
        shapes = super()._mlp(layer)
        shapes.pop("ffn_gate_inp_shexp", None)
        if self.architecture == "granitehybrid":
            return shapes
        if "expert_count" in self.more:
            shapes["exp_probs_b.bias"] = (self.more["expert_count"],)
        ungated = {name: shape for name, shape in shapes.items() if name == "ffn_gate_inp" or "gate" not in name}
        return {} if self.pattern[layer] in "M*" else ungated


def mamba(heads: int, head_size: int, groups: int) -> dict[str, Any]:
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": groups}
    sizes |= {"time_step_rank": heads, "inner_size": heads * head_size}
    return {f"ssm.{key}": size for key, size in sizes.items()}


class GptOss(Model):
    def _norms(self) -> Shapes:
        return dict.fromkeys(("attn_norm", "post_attention_norm"), (self.width,))

    def _attention(self) -> Shapes:
        matrices = {name: shape for name, shape in super()._attention().items() if "norm" not in name}
        return self._biased(matrices) | {"attn_sinks": (self.heads,)}

    def _mlp(self, layer: int) -> Shapes:
        return self._biased(super()._mlp(layer))

    def _biased(self, matrices: Shapes) -> Shapes:
        return matrices | {f"{name}.bias": shape[:-1] for name, shape in matrices.items()}


class MuseGlimmer(Model):
    def _norms(self) -> Shapes:
        return super()._norms() | dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (self.width,))

    def _attention(self) -> Shapes:
        return super()._attention() | {"attn_gate": (self.heads * self.head_size, self.width)}


@dataclass(frozen=True)
class Gemma4(Model):
    """`kv_heads` and `head_size` are those of the layers with a window."""

    full_kv_heads: int = 2
    sharing: float = 0.0  # about what part of the layers share keys

    def keys(self) -> dict[str, Any]:
        slides = [self._slides(layer) for layer in range(self.layers)]
        sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
        return (
            super().keys()
            | dict.fromkeys(sizes, 2 * self.head_size)
            | {f"{key}_swa": self.head_size for key in sizes}
            | {
                "attention.head_count_kv": [self.kv_heads if each else self.full_kv_heads for each in slides],
                "attention.sliding_window_pattern": slides,
                "attention.shared_kv_layers": self.layers - self._keeping(),
                "embedding_length_per_layer_input": 256 if self.sharing else 0,
                "final_logit_softcapping": 30.0,
                "rope.freq_base_swa": 10_000.0,
            }
        )

    def tensors(self) -> Shapes:
        shapes = super().tensors() | {"rope_freqs.weight": (self.head_size,)}
        if self.sharing:
            shapes["per_layer_token_embd.weight"] = (self.vocabulary, 256 * self.layers)
            shapes["per_layer_model_proj.weight"] = (256 * self.layers, self.width)
            shapes["per_layer_proj_norm.weight"] = (256,)
        return {name.replace(".scale.weight", ".scale"): shape for name, shape in shapes.items()}

    def _slides(self, layer: int) -> bool:
        return layer % 6 != 5 and layer < self.layers - 1

    def _keeping(self) -> int:
        """How many layers keep keys: whole runs of six, if any others share them."""
        return (
            min(self.layers, 6 * max(round(self.layers * (1 - self.sharing) / 6), 1)) if self.sharing else self.layers
        )

    def _mixer(self, layer: int) -> Shapes:
        full = replace(self, kv_heads=self.full_kv_heads, head_size=2 * self.head_size)
        shapes = (self if self._slides(layer) else full)._attention()
        absent = ["attn_k", "attn_v", "attn_k_norm"] if layer >= self._keeping() else []
        absent += [] if self.sharing or self._slides(layer) else ["attn_v"]
        return {name: shape for name, shape in shapes.items() if name not in absent}

    def _mlp(self, layer: int) -> Shapes:
        shapes = Model._mlp(replace(self, more={}), layer) | {"layer_output_scale": (1,)}
        if self.sharing:
            shapes |= {"inp_gate": (256, self.width), "proj": (self.width, 256), "post_norm": (self.width,)}
        if count := self.more.get("expert_count"):
            vectors = ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2", "ffn_gate_inp.scale")
            shapes |= super()._mlp(layer) | dict.fromkeys(vectors, (self.width,)) | {"ffn_down_exps.scale": (count,)}
            (_, hidden, _), _ = shapes.pop("ffn_gate_exps"), shapes.pop("ffn_up_exps")
            shapes["ffn_gate_up_exps"] = (count, 2 * hidden, self.width)
        return shapes


def experts(count: int, chosen: int, width: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": chosen, "expert_feed_forward_length": width}


def delta_net(value_heads: int) -> dict[str, Any]:
    sizes = {"conv_kernel": 4, "state_size": 128, "group_count": 16}
    sizes |= {"time_step_rank": value_heads, "inner_size": 128 * value_heads}
    rope = {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    return {f"ssm.{key}": size for key, size in sizes.items()} | rope | {"full_attention_interval": 4}


def latent(query_rank: int, key_size: int, value_size: int, shared_experts: int, scale: float) -> dict[str, Any]:
    return {
        "attention.kv_lora_rank": 512,
        "attention.value_length": 512,
        "attention.q_lora_rank": query_rank,
        "attention.key_length_mla": key_size,
        "attention.value_length_mla": value_size,
        "rope.dimension_count": 64,
        "leading_dense_block_count": 1,
        "expert_shared_count": shared_experts,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": scale,
    }


# fmt: off
MODELS = {
    "llama-3.2-1b": Model("llama", 16, 2048, 8192, 32, 8, 64, 128_256, True),
    "llama-3.1-8b": Model("llama", 32, 4096, 14_336, 32, 8, 128, 128_256, False),
    "qwen3.5-0.8b": Model("qwen35", 24, 1024, 3584, 8, 2, 256, 248_320, True, delta_net(16)),
    "qwen3.5-9b": Model("qwen35", 32, 4096, 12_288, 16, 4, 256, 248_320, False, delta_net(32)),
    "qwen3.5-35b-a3b": Model("qwen35moe", 40, 2048, 512, 16, 2, 256, 248_320, False,
                             delta_net(32) | experts(256, 8, 512) | {"expert_shared_feed_forward_length": 512}),
    "qwen4-35b-a3b": Qwen4("qwen4exp", 40, 2048, 512, 16, 2, 256, 248_320, False,
                           delta_net(32) | experts(256, 8, 512) | {"expert_shared_feed_forward_length": 512}),
    "qwen3-30b-a3b": Model("qwen3moe", 48, 2048, 6144, 32, 4, 128, 151_936, False, experts(128, 8, 768)),
    "olmoe-1b-7b": Model("olmoe", 16, 2048, 1024, 16, 16, 128, 50_304, False, experts(64, 8, 1024)),
    "gemma-2-2b": Model("gemma2", 26, 2304, 9216, 8, 4, 256, 256_000, True,
                        {"attention.sliding_window": 4096, "attn_logit_softcapping": 50.0,
                         "final_logit_softcapping": 30.0}),
    "gemma-3-1b": Model("gemma3", 26, 1152, 6912, 4, 1, 256, 262_144, True, {"attention.sliding_window": 512}),
    "gemma-4-e4b": Gemma4("gemma4", 42, 2560, 10_240, 8, 2, 256, 262_144, True, {"attention.sliding_window": 512},
                          sharing=18 / 42),
    "gemma-4-26b-a4b": Gemma4("gemma4", 30, 2816, 2112, 16, 8, 256, 262_144, True,
                              experts(128, 8, 704) | {"attention.sliding_window": 1024}),
    "lfm2-1.2b": Model("lfm2", 16, 2048, 8192, 32, 8, 64, 65_536, True, {"shortconv.l_cache": 3}),
    "lfm2-8b-a1b": Model("lfm2moe", 24, 2048, 7168, 32, 8, 64, 65_536, True,
                         experts(32, 4, 1792) | {"shortconv.l_cache": 3, "leading_dense_block_count": 2,
                                                 "expert_gating_func": 2}),
    "lfm3-1.7b": Lfm3("lfm3", 24, 2048, 7680, 16, 4, 128, 128_000, True,
                      {"shortconv.l_cache": 7, "attention.sliding_window": 256}),
    "ministral-3-3b": Model("mistral3", 26, 3072, 9216, 32, 8, 128, 131_072, True,
                            {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0,
                             "rope.scaling.original_context_length": 16_384, "rope.scaling.yarn_log_multiplier": 1.0,
                             "attention.temperature_scale": 0.1}),
    "qwen3-next-80b-a3b": Qwen3Next("qwen3next", 48, 2048, 5120, 16, 2, 256, 151_936, False,
                                    delta_net(32) | experts(512, 10, 512) | {"expert_shared_feed_forward_length": 512}),
    "granite-4.0-h-micro": MambaHybrid("granitehybrid", 40, 2048, 8192, 32, 8, 64, 100_352, True,
                                       mamba(64, 64, 1), "MMMMM*MMMM" * 4),
    "granite-4.0-h-tiny": MambaHybrid("granitehybrid", 40, 1536, 512, 12, 4, 128, 100_352, True,
                                      mamba(48, 64, 1) | experts(64, 6, 512)
                                      | {"expert_shared_feed_forward_length": 1024}, "MMMMM*MMMM" * 4),
    "nemotron-3-nano-4b": MambaHybrid("nemotron_h", 42, 3136, 12_544, 40, 8, 128, 131_072, False,
                                      mamba(96, 80, 8), "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-"),
    "nemotron-3-nano-30b-a3b": MambaHybrid("nemotron_h_moe", 52, 2688, 1856, 32, 2, 128, 131_072, False,
                                           mamba(64, 64, 8) | experts(128, 6, 1856)
                                           | {"expert_shared_feed_forward_length": 3712, "expert_weights_norm": True},
                                           "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"),
    "phi-3-mini": Model("phi3", 32, 3072, 8192, 32, 32, 96, 32_064, False,
                        {"context_length": 4096, "attention.sliding_window": 2047}),
    "gpt-oss-20b": GptOss("gpt-oss", 24, 2880, 2880, 64, 8, 64, 201_088, False,
                          experts(32, 4, 2880) | {"attention.sliding_window": 128, "rope.freq_base": 150_000.0,
                                                  "rope.scaling.type": "yarn", "rope.scaling.factor": 32.0,
                                                  "rope.scaling.original_context_length": 4096}),
    "muse-glimmer-30b": MuseGlimmer("muse-glimmer", 52, 6656, 19_968, 32, 2, 128, 202_048, False,
                                    {"attention.sliding_window": 2048, "attention.sliding_window_pattern": 4,
                                     "logit_scale": 26**-0.5, "final_logit_softcapping": 20.0}),
    "gpt2": Model("gpt2", 12, 768, 3072, 12, 12, 64, 50_257, True, {"context_length": 1024}),
    "moonlight-16b-a3b": Model("deepseek2", 27, 2048, 11_264, 16, 1, 576, 163_840, False,
                               experts(64, 6, 1408) | latent(0, 192, 128, 2, 2.446)),
    "glm-4.7-flash": Model("deepseek2", 47, 2048, 10_240, 20, 1, 576, 154_880, False,
                           experts(64, 4, 1536) | latent(768, 256, 256, 1, 1.8)),
}
# fmt: on
