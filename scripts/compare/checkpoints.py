"""The small checkpoints that models.py makes: each family's variants, in the spellings that published folders have."""
import dataclasses
import json
from typing import Callable

import torch
from safetensors.torch import load_file, save_file

VOCAB = 211


@dataclasses.dataclass
class Case:
    model_type: str
    config: dict
    stored: dict = dataclasses.field(default_factory=dict)  # changes to config.json, in which ... removes a key
    tensors: Callable = None  # changes the stored tensors
    trains: bool = False
    rate: float = 3e-3
    towers: bool = False


def rope(kind, **more):
    return dict(rope_parameters=dict(rope_type=kind, rope_theta=500.0, **more))


def old_rope(scaling=None, **more):
    return dict(rope_parameters=..., rope_theta=300.0, rope_scaling=scaling, **more)


def stacked(tensors):
    """Experts as whole tensors, where they are stored one by one."""
    for name in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        stem, count = name.removesuffix("0.down_proj.weight"), MOE["num_experts"]
        each = lambda part: torch.stack([tensors.pop(f"{stem}{e}.{part}_proj.weight") for e in range(count)])
        tensors[stem + "gate_up_proj"] = torch.cat([each("gate"), each("up")], 1)
        tensors[stem + "down_proj"] = each("down")


def mxfp4(tensors):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[name + "_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[name + "_scales"] = torch.randint(121, 125, (experts, outputs, inputs // 32), dtype=torch.uint8)


def unused(*names):
    return lambda tensors: tensors.update({name: torch.ones(3) for name in names})


GPT2 = dict(vocab_size=VOCAB, n_positions=96, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0,
            resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0)
BASE = dict(vocab_size=VOCAB, hidden_size=64, intermediate_size=96, num_hidden_layers=4, num_attention_heads=4,
            num_key_value_heads=2, max_position_embeddings=512, bos_token_id=1, eos_token_id=2)
TIED, UNTIED = dict(tie_word_embeddings=True), dict(tie_word_embeddings=False)
LLAMA3 = dict(factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64)
YARN = dict(factor=4.0, original_max_position_embeddings=128)
WINDOW = dict(use_sliding_window=True, sliding_window=7)
MOE = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=24)
QWEN3_5 = dict(BASE, head_dim=32, linear_key_head_dim=16, linear_value_head_dim=8, linear_num_key_heads=2,
               linear_num_value_heads=4)
QWEN3_5_MOE = dict({k: v for k, v in QWEN3_5.items() if k != "intermediate_size"}, **MOE,
                   shared_expert_intermediate_size=40)
QWEN_TOWER = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=64)
GEMMA = dict(BASE, head_dim=8, sliding_window=7, layer_types=["sliding_attention", "full_attention"] * 2)
GEMMA4 = dict(GEMMA, global_head_dim=16, vocab_size_per_layer_input=VOCAB, hidden_size_per_layer_input=8)
SIGLIP = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2, image_size=16,
              patch_size=4)
GPT_OSS = dict(BASE, head_dim=16, sliding_window=7, num_local_experts=5, num_experts_per_tok=2)
LFM2 = dict(BASE, layer_types=["conv", "conv", "full_attention", "conv"], block_multiple_of=16)
MAMBA2 = dict(vocab_size=VOCAB, hidden_size=32, num_hidden_layers=3, num_heads=8, head_dim=8, state_size=16, n_groups=1,
              chunk_size=16)

CASES = {
    "gpt2": Case("gpt2", GPT2, trains=True),
    "gpt2, untied, ReLU": Case("gpt2", dict(GPT2, **UNTIED, activation_function="relu", n_inner=96,
                                            layer_norm_epsilon=0.01)),
    "llama, llama3 rope": Case("llama", dict(BASE, head_dim=32, **rope("llama3", **LLAMA3)), trains=True),
    "llama, tied, linear rope": Case("llama", dict(BASE, **TIED, rms_norm_eps=0.01),
                                     old_rope(dict(type="linear", factor=4.0))),
    "llama, biases, GELU, YaRN": Case("llama", dict(BASE, attention_bias=True, mlp_bias=True, hidden_act="gelu",
                                                    **rope("yarn", **YARN, beta_fast=8, mscale=2.0,
                                                           mscale_all_dim=0.5))),
    "mistral": Case("mistral", dict(BASE, sliding_window=7, head_dim=8), trains=True),
    "mistral, no window": Case("mistral", dict(BASE, sliding_window=None, **TIED), old_rope(head_dim=...)),
    "mistral, some windows": Case("mistral", dict(BASE, sliding_window=7), dict(layer_types=GEMMA["layer_types"])),
    "mistral, with a tower": Case("mistral3", dict(text_config=dict(BASE, model_type="mistral", head_dim=16), **UNTIED,
                                                   vision_config=dict(SIGLIP, head_dim=8)), towers=True),
    "qwen2": Case("qwen2", dict(BASE, **TIED), old_rope(layer_types=..., sliding_window=5), trains=True),
    "qwen2, windows, YaRN": Case("qwen2", dict(BASE, **WINDOW, max_window_layers=2),
                                 old_rope(dict(type="yarn", **YARN), layer_types=...)),
    "qwen3": Case("qwen3", dict(BASE, head_dim=32, **TIED), trains=True),
    "qwen3, biases, windows": Case("qwen3", dict(BASE, head_dim=8, attention_bias=True, **WINDOW, max_window_layers=1,
                                                 **rope("yarn", **YARN, attention_factor=1.3, truncate=False))),
    "qwen3_moe": Case("qwen3_moe", dict(BASE, **MOE, head_dim=8, norm_topk_prob=True), trains=True),
    "qwen3_moe, stacked, partly dense": Case(
        "qwen3_moe", dict(BASE, **MOE, **WINDOW, **TIED, decoder_sparse_step=2, mlp_only_layers=[3]),
        old_rope(num_local_experts=..., num_experts=6), stacked),
    "qwen3_5": Case("qwen3_5_text", QWEN3_5, trains=True),
    "qwen3_5, YaRN, biases": Case(
        "qwen3_5_text", dict(QWEN3_5, **TIED, attention_bias=True, linear_conv_kernel_dim=3, full_attention_interval=2,
                             **rope("yarn", **YARN, partial_rotary_factor=0.5, mrope_section=[3, 3, 2])),
        dict(layer_types=..., full_attention_interval=2), unused("mtp.fc.weight")),
    "qwen3_5, with a tower": Case("qwen3_5", dict(text_config=dict(QWEN3_5, **TIED), vision_config=QWEN_TOWER, **TIED),
                                  tensors=unused("mtp.fc.weight"), towers=True),
    "qwen3_5_moe": Case("qwen3_5_moe_text", QWEN3_5_MOE, trains=True),
    "qwen3_5_moe, stacked, with a tower": Case("qwen3_5_moe", dict(text_config=QWEN3_5_MOE, vision_config=QWEN_TOWER),
                                               tensors=stacked, towers=True),
    "smollm3": Case("smollm3", dict(BASE, pad_token_id=4), trains=True),
    "smollm3, windows, biases": Case(
        "smollm3", dict(BASE, **UNTIED, **WINDOW, pad_token_id=None, no_rope_layer_interval=2, mlp_bias=True,
                        attention_bias=True), old_rope(layer_types=..., no_rope_layers=...)),
    "gemma3": Case("gemma3_text", dict(GEMMA, query_pre_attn_scalar=12), trains=True),
    "gemma3, capped, linear rope": Case(
        "gemma3_text", dict(GEMMA, **UNTIED, final_logit_softcapping=3.0, attention_bias=True),
        old_rope(dict(rope_type="linear", factor=8.0), rope_local_base_freq=40.0, layer_types=...,
                 sliding_window_pattern=3), trains=True),
    "gemma3, with a tower": Case("gemma3", dict(text_config=GEMMA, vision_config=SIGLIP, mm_tokens_per_image=4),
                                 towers=True),
    "gemma4": Case("gemma4_text", dict(GEMMA4, num_kv_shared_layers=2, use_double_wide_mlp=True,
                                       final_logit_softcapping=30.0), trains=True),
    # The one above drifts by 5e-3 in PyTorch itself if its weights start 1e-7 apart, so it may miss the tolerance.
    "gemma4, a lower rate": Case("gemma4_text", dict(GEMMA4, num_kv_shared_layers=2, use_double_wide_mlp=True,
                                                     final_logit_softcapping=30.0), trains=True, rate=3e-4),
    # At the usual rate, this one drifts by 1e-2 in PyTorch itself if its weights start 1e-7 apart.
    "gemma4, experts, keys as values": Case(
        "gemma4_text", dict(GEMMA4, hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1,
                            enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=24),
        trains=True, rate=3e-4),
    "gemma4, older keys": Case(
        "gemma4_text", dict(GEMMA4, **UNTIED, num_kv_shared_layers=1, attention_bias=True, attention_k_eq_v=True,
                            num_global_key_value_heads=1),
        dict(per_layer_config=..., global_head_dim=16, num_global_key_value_heads=1, rope_parameters=...),
        unused("model.layers.3.self_attn.k_norm.weight")),
    "gemma4, with a tower": Case(
        "gemma4", dict(text_config=dict(GEMMA4, use_bidirectional_attention="vision"),
                       vision_config=dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, head_dim=8,
                                          num_attention_heads=2, num_key_value_heads=2, position_embedding_size=8)),
        towers=True),
    "gpt_oss": Case("gpt_oss", GPT_OSS, trains=True),
    "gpt_oss, plain rope, no biases": Case("gpt_oss", dict(GPT_OSS, **TIED, attention_bias=False, **rope("default"))),
    "gpt_oss, MXFP4": Case(
        "gpt_oss", GPT_OSS, old_rope(dict(rope_type="yarn", truncate=False, **YARN),
                                     swiglu_limit=7.0, quantization_config=dict(quant_method="mxfp4")), mxfp4),
    "lfm2": Case("lfm2", LFM2, trains=True),
    "lfm2, older keys, biases": Case(
        "lfm2", dict(LFM2, **UNTIED, conv_bias=True, conv_L_cache=4, block_auto_adjust_ff_dim=False),
        old_rope(layer_types=..., full_attn_idxs=[2], intermediate_size=..., block_ff_dim=96, tie_word_embeddings=...,
                 tie_embedding=False)),
    "mamba2": Case("mamba2", MAMBA2, trains=True),
    "mamba2, groups, limits, biases": Case("mamba2", dict(MAMBA2, n_groups=2, use_bias=True, use_conv_bias=False,
                                                          time_step_limit=(0.01, 0.05), conv_kernel=3)),
    "mamba2, tied, older keys": Case("mamba2", dict(MAMBA2, **TIED), dict(time_step_limit=[0.0, float("inf")])),
}


def respell(case, folder):
    """Applies a case's changes to the folder that transformers wrote."""
    config = json.loads((folder / "config.json").read_text()) | case.stored
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))
    if case.tensors:
        tensors = load_file(folder / "model.safetensors")
        case.tensors(tensors)
        save_file(tensors, folder / "model.safetensors", dict(format="pt"))
