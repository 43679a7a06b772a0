"""Compares tide's models with those of transformers, in f32. Exits with 1 if any check fails.

Small models with random weights are always checked, so nothing has to be downloaded. tide runs on its default device
(set TIDE_DEVICE to choose), and PyTorch on the CPU.
"""
import argparse
import copy
import subprocess
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, Mxfp4Config

from checkpoints import CASES, VOCAB, respell

TOLERANCE = 1e-3
NEW_TOKENS = 24
PROMPT = "The tide rises twice a day because the Moon pulls on the oceans, and the sailors who first noticed it"
FRESH = "GPT Llama Mistral Qwen2 Qwen3 Qwen3Moe Qwen3_5 Qwen3_5Moe SmolLM3 Gemma3 Gemma4 GptOss Lfm2 Mamba2".split()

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


def open_model(folder, towers=False, strict=True):
    widened = "quantization_config" in (Path(folder) / "config.json").read_text()
    model, problems = (AutoModelForImageTextToText if towers else AutoModelForCausalLM).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, attn_implementation="eager",
        **dict(quantization_config=Mxfp4Config(dequantize=True)) if widened else {})
    if problems["missing_keys"] or strict and any(problems.values()):
        sys.exit(f"transformers does not open {folder} cleanly: {problems}")
    return model.float().eval()


@torch.no_grad()
def compare(tide, name, job, folder, ids, towers=False):
    with tempfile.TemporaryDirectory() as work:
        ours = run_tide(tide, job, folder, Path(work), ids=ids, count=torch.tensor(NEW_TOKENS))
        saved = Path(work) / "saved"
        model = open_model(folder, towers, strict=False) if job == "load" else open_model(saved)
        logits = model(ids).logits
        for way in ["whole", "cached", "packed"]:
            report_difference(name, f"logits, {way}", ours[way], logits)
        longer = torch.cat([ids, ours["generated"][:, :-1]], 1)
        same = (ours["generated"] == model(longer).logits[:, -NEW_TOKENS:].argmax(-1)).sum().item()
        report(name, "greedy continuation", same == NEW_TOKENS, f"{same} of {NEW_TOKENS} tokens")
        if job == "load":
            del model
            report_difference(name, "logits in transformers after tide saves it", open_model(saved)(ids).logits, logits)


def make_checkpoint(case, folder, noise):
    config = AutoConfig.for_model(case.model_type, **copy.deepcopy(case.config))
    model = (AutoModelForImageTextToText if case.towers else AutoModelForCausalLM).from_config(config)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.requires_grad or name.endswith("layer_scalar"):
            tensor.data += noise * torch.randn_like(tensor)
    model.save_pretrained(folder, max_shard_size="1GB" if case.tensors else "100KB")
    respell(case, folder)


def compare_gradients(tide, name, folder, ids):
    model = open_model(folder).train()
    torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits[0], ids[0, 1:]).backward()
    with tempfile.TemporaryDirectory() as work:
        run_tide(tide, "gradients", folder, Path(work), ids=ids)
        ours = dict(open_model(Path(work) / "saved").named_parameters())
    worst = max(((ours[key] - p.grad).norm() / (p.grad.norm() + 1e-4)).item() for key, p in model.named_parameters())
    report(name, "each gradient, relative to its norm", worst <= TOLERANCE, f"{worst:.1e}")


def compare_training(tide, name, folder, rate):
    model = open_model(folder).train()
    batches = (torch.randint(VOCAB, (10, 4, 1)) + 3 * torch.arange(33)) % VOCAB  # something to learn
    with tempfile.TemporaryDirectory() as work:
        ours = run_tide(tide, "train", folder, Path(work), batches=batches, rate=torch.tensor(rate))["losses"]
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, betas=(0.9, 0.95), weight_decay=0.1)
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
    parser.add_argument("folders", nargs="*", help="Hugging Face folders, with their tokenizers")
    parser.add_argument("--only", default="", help="a regular expression for the names of the small models")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in filter(re.compile(arguments.only).search, [*CASES, *(f"{name} made in tide" for name in FRESH)]):
        torch.manual_seed(0)
        ids, case = torch.randint(VOCAB, (1, 64)), CASES.get(name)
        if not case:
            compare(arguments.tide, name, "fresh", name.split()[0], ids)
            continue
        with tempfile.TemporaryDirectory() as folder:
            make_checkpoint(case, Path(folder), 0.15)  # enough that every part matters
            compare(arguments.tide, name, "load", folder, ids, case.towers)
            if case.trains:
                compare_gradients(arguments.tide, name, folder, ids)
        if case.trains:
            with tempfile.TemporaryDirectory() as folder:
                make_checkpoint(case, Path(folder), 0.03)  # with more, ten steps amplify the rounding of f32
                compare_training(arguments.tide, name, folder, case.rate)
    for folder in arguments.folders:
        prompt = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids
        compare(arguments.tide, Path(folder).name, "load", folder, prompt)
    sys.exit(1 if failures else 0)


main()
