"""Times in transformers the training step that examples/bench/ops.lua times as its `qwen3_5` case. It needs a GPU.

The step is forward, backward, clipping and fused AdamW on f32 weights under bf16 autocast. transformers takes the delta
rule from flash-linear-attention, and the convolution from causal-conv1d, if they are installed.
"""
import argparse
import statistics
import sys
import time

import torch

CASE = "qwen3_5 layers=24 H=8 Hkv=2 D=256 Hdelta=16 Ddelta=128 C=1024 hidden=3584 vocab=248320 B=4 L=2048"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--case", default=CASE)
parser.add_argument("--compile", action="store_true", help="compile each block, and the loss")
parser.add_argument("--no-fla", action="store_true", help="use transformers' own delta rule")
parser.add_argument("--device", default="cuda")
arguments = parser.parse_args()
if arguments.no_fla:
    sys.modules["fla"] = None

from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig  # after fla may have been hidden

c = {key: int(value) for key, value in (word.split("=") for word in arguments.case.split()[1:])}
config = Qwen3_5TextConfig(
    vocab_size=c["vocab"], num_hidden_layers=c["layers"], hidden_size=c["C"], intermediate_size=c["hidden"],
    num_attention_heads=c["H"], num_key_value_heads=c["Hkv"], head_dim=c["D"], tie_word_embeddings=True,
    linear_num_key_heads=c["Hdelta"], linear_num_value_heads=c["Hdelta"], linear_key_head_dim=c["Ddelta"],
    linear_value_head_dim=c["Ddelta"], use_cache=False)
with torch.device(arguments.device):
    model = Qwen3_5ForCausalLM(config).train()
    ids, targets = torch.randint(c["vocab"], (2, c["B"], c["L"]))
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)


def loss_of(features):
    return torch.nn.functional.cross_entropy(model.lm_head(features).flatten(0, 1), targets.flatten())


if arguments.compile:
    loss_of = torch.compile(loss_of, dynamic=False)
    for block in model.model.layers:
        block.compile(dynamic=False)


def seconds(steps):
    start = time.perf_counter()
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast(arguments.device, torch.bfloat16):
            loss = loss_of(model.model(ids).last_hidden_state)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    model.lm_head.weight[0, 0].item()  # waits for the device
    return (time.perf_counter() - start) / steps


peer = "transformers" + ("+fla" if sys.modules.get("fla") else "") + ("+compile" if arguments.compile else "")
print(f"# {arguments.case}: {peer}: first step {seconds(1):.1f} s", flush=True)
seconds(1)
print(f"{arguments.case}\tstep\t{peer}\t{1e3 * statistics.median(seconds(2) for _ in range(3)):.4f}")
if arguments.device == "cuda":
    print(f"# {arguments.case}: {peer}: peak {torch.cuda.max_memory_allocated() / 2**30:.2f} GiB")
