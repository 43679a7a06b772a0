"""Compares tide's LoRA adapters with peft's, in f32: each opens the other's, with the same logits and gradients.

With a model and an adapter, such as that of `tide finetune`, it checks those. Otherwise it checks a small random model
of each family. Exits with 1 if any check fails.
"""
import argparse
import copy
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from checkpoints import CASES, VOCAB

TOLERANCE = 1e-3
NAMES = ["llama, llama3 rope",
         *(name for name in CASES if "," not in name or name.endswith("with a tower") and "mistral" not in name)]
SETTINGS = {
    "all layers": dict(r=8, lora_alpha=4, target_modules="all-linear"),
    "a few layers, rsLoRA": dict(r=3, use_rslora=True, lora_dropout=0.1, layers_to_transform=[0, 1, 2],
                                 target_modules=["q_proj", "v_proj", "c_fc", "in_proj_z", "in_proj"]),
}

failures = []


def report(name, what, difference):
    print(f"{'ok    ' if difference <= TOLERANCE else 'FAILED'}  {name}: {what}: {difference:.1e}", flush=True)
    if not difference <= TOLERANCE:
        failures.append(name)


def open_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def compare(tide, name, job, folder, adapter):
    ids = torch.randint(VOCAB, (1, 24))
    with tempfile.TemporaryDirectory() as work:
        save_file(dict(ids=ids), f"{work}/in.safetensors")
        subprocess.run([tide, Path(__file__).with_suffix(".lua"), job, folder, adapter, work], check=True)
        ours = load_file(f"{work}/out.safetensors")
        gradients = load_file(f"{work}/gradients/adapter_model.safetensors")
    model = peft.PeftModel.from_pretrained(open_model(folder), adapter, is_trainable=True).eval()
    logits = model(input_ids=ids).logits
    with model.disable_adapter(), torch.no_grad():
        change = (model(input_ids=ids).logits - logits).abs().max().item()
    report(name, f"logits, which the adapter moves by {change:.2f}", (ours["logits"] - logits).abs().max().item())
    report(name, "logits after merging", (ours["merged"] - logits).abs().max().item())
    torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:]).backward()
    theirs = {key.replace(".default", ""): p.grad for key, p in model.named_parameters() if p.grad is not None}
    report(name, f"{len(theirs)} gradients, relative to their norms",
           max(((gradients[key] - grad).norm() / (grad.norm() + 1e-4)).item() for key, grad in theirs.items()))


def compare_family(tide, name, work):
    case, folder = CASES[name], work / "model"
    config = AutoConfig.for_model(case.model_type, **copy.deepcopy(case.config))
    model = (AutoModelForImageTextToText if case.towers else AutoModelForCausalLM).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    compare(tide, f"{name}, from tide", "make", folder, work / "tide")
    for label, settings in SETTINGS.items():
        try:
            model = peft.get_peft_model(open_model(folder), peft.LoraConfig(**settings, init_lora_weights=False))
        except ValueError as error:
            print(f"none    {name}, {label}: peft refuses: {str(error)[:90]}")
            continue
        if model.peft_config["default"].target_parameters:
            print(f"none    {name}, {label}: peft adapts the experts, which tide refuses")
            continue
        model.save_pretrained(work / label)
        compare(tide, f"{name}, from peft, {label}", "load", folder, work / label)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tide", help="the path of the tide program")
    parser.add_argument("folders", nargs="*", metavar="MODEL ADAPTER", help="two folders")
    parser.add_argument("--only", default="", help="a regular expression for the names of the small models")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    if arguments.folders:
        compare(arguments.tide, arguments.folders[1], "load", *arguments.folders)
    for name in [] if arguments.folders else filter(re.compile(arguments.only).search, NAMES):
        with tempfile.TemporaryDirectory() as work:
            try:
                compare_family(arguments.tide, name, Path(work))
            except Exception as error:  # so that one family hides no other
                report(name, f"{type(error).__name__}: {str(error)[:200]}", float("nan"))
    sys.exit(1 if failures else 0)


main()
