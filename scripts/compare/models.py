"""Compares tide's models with those of transformers, in f32. Exits with 1 if any check fails.

Small models with random weights are always checked, so nothing has to be downloaded. tide runs on its default device
(set TIDE_DEVICE to choose), and PyTorch on the CPU.
"""
import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, LlamaConfig

TOLERANCE = 1e-3
NEW_TOKENS = 24
VOCAB = 211
PROMPT = "The tide rises twice a day because the Moon pulls on the oceans, and the sailors who first noticed it"

GPT2 = dict(vocab_size=VOCAB, n_positions=96, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0,
            resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0)
LLAMA = dict(vocab_size=VOCAB, hidden_size=64, intermediate_size=160, num_hidden_layers=3, num_attention_heads=4,
             num_key_value_heads=2, max_position_embeddings=512)
LLAMA3_ROPE = dict(rope_type="llama3", rope_theta=5000.0, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
                   original_max_position_embeddings=64)
RANDOM = {
    "GPT-2": GPT2Config(**GPT2),
    "GPT-2, untied, ReLU": GPT2Config(**GPT2, tie_word_embeddings=False, activation_function="relu", n_inner=96,
                                      layer_norm_epsilon=0.01),
    "Llama, untied, llama3 rope": LlamaConfig(**LLAMA, head_dim=32, rope_parameters=LLAMA3_ROPE, eos_token_id=[1, 2]),
    "Llama, tied, linear rope": LlamaConfig(**LLAMA, tie_word_embeddings=True, rms_norm_eps=0.01,
                                            rope_parameters=dict(rope_type="linear", rope_theta=1e4, factor=4.0)),
}

failures = []


def report(name, what, ok, figure):
    print(f"{'ok    ' if ok else 'FAILED'}  {name}: {what}: {figure}", flush=True)
    if not ok:
        failures.append(name)


def report_difference(name, what, ours, theirs):
    difference = (ours - theirs).abs().max().item()
    report(name, what, ours.shape == theirs.shape and difference <= TOLERANCE, f"{difference:.1e}")


def run_tide(tide, job, folder, work, **inputs):
    save_file(inputs, work / "in.safetensors")
    subprocess.run([tide, Path(__file__).with_suffix(".lua"), job, folder, work], check=True)
    return load_file(work / "out.safetensors")


def open_model(folder):
    model, problems = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if any(problems.values()):
        sys.exit(f"transformers does not open {folder} cleanly: {problems}")
    return model.eval()


def continuation(model, ids):
    chosen, cache = [], None
    for _ in range(NEW_TOKENS):
        result = model(chosen[-1] if chosen else ids, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        chosen.append(result.logits[:, -1:].argmax(-1))
    return torch.cat(chosen, 1)


@torch.no_grad()
def compare(tide, name, job, folder, ids):
    with tempfile.TemporaryDirectory() as work:
        ours = run_tide(tide, job, folder, Path(work), ids=ids, count=torch.tensor(NEW_TOKENS))
        saved = Path(work) / "saved"
        model = open_model(folder if job == "load" else saved)
        logits = model(ids).logits
        report_difference(name, "logits", ours["logits"], logits)
        same = (ours["continuation"] == continuation(model, ids)).sum().item()
        report(name, "greedy continuation", same == NEW_TOKENS, f"{same} of {NEW_TOKENS} tokens")
        if job == "load":
            del model
            report_difference(name, "logits in transformers after tide saves it", open_model(saved)(ids).logits, logits)


def compare_training(tide, name, config):
    model = AutoModelForCausalLM.from_config(config).train()
    batches = (torch.randint(VOCAB, (10, 8, 1)) + 3 * torch.arange(33)) % VOCAB  # something to learn
    with tempfile.TemporaryDirectory() as work:
        model.save_pretrained(Path(work) / "model")
        ours = run_tide(tide, "train", Path(work) / "model", Path(work), batches=batches)["losses"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95), weight_decay=0.1)
    losses = []
    for rows in batches:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    report_difference(name, f"ten AdamW losses, from {losses[0]:.3f} to {losses[-1]:.3f}", ours, torch.tensor(losses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tide", help="the path of the tide program")
    parser.add_argument("folders", nargs="*", help="Hugging Face folders of GPT-2 or Llama type, with their tokenizers")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    ids = torch.randint(VOCAB, (1, 64))
    for name, config in RANDOM.items():
        model = AutoModelForCausalLM.from_config(config)
        for parameter in model.parameters():  # large enough that every part matters
            parameter.data += 0.2 * torch.randn_like(parameter)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder, max_shard_size="100KB")
            compare(arguments.tide, f"sharded {name}", "load", folder, ids)
    for name in ["GPT", "Llama"]:
        compare(arguments.tide, f"{name} made in tide", "fresh", name, ids)
    for name in ["GPT-2", "Llama, untied, llama3 rope"]:
        compare_training(arguments.tide, name, RANDOM[name])
    for folder in arguments.folders:
        prompt = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids
        compare(arguments.tide, Path(folder).name, "load", folder, prompt)
    sys.exit(1 if failures else 0)


main()
