"""Compares the forward passes of the gated delta rule, KDA and GLA with flash-linear-attention's, in bf16 on a GPU.

    python scripts/compare/delta_rule.py build/tide [gated_delta|kda|gla ...]

Prints both libraries' errors against the recurrence in f64, then their milliseconds by the method of
examples/bench/ops.lua. It fails if an error of tide's is more than twice the other's.
"""
import argparse
import json
import pathlib
import struct
import subprocess
import sys
import tempfile

import torch
from fla.ops.gated_delta_rule import chunk_gated_delta_rule
from fla.ops.gla import chunk_gla
from fla.ops.kda import chunk_kda

from flex_attention import replay_time

HERE = pathlib.Path(__file__).parent
HEADS, SIZE, ERROR_LENGTH = 32, 128, 512
# Each has its benchmark case, and its batches and lengths.
CASES = {
    "gated_delta": ("gated_delta B={} L={} H=16 Hv=32 D=128", [(1, 8192), (1, 32768), (8, 4096)]),
    "kda": ("gated_delta B={} L={} H=32 Hv=32 D=128 channels=1", [(1, 8192), (8, 4096)]),
    "gla": ("linear_attention B={} L={} H=32 D=128 decay=1 channels=1", [(1, 8192), (8, 4096)]),
}


def inputs_of(op, batch, length):
    def randn(heads):
        return torch.randn(batch, length, heads, SIZE, device="cuda", dtype=torch.bfloat16)

    key_heads, channels = (HEADS // 2, ()) if op == "gated_delta" else (HEADS, (SIZE,))
    x = {"q": randn(key_heads), "k": randn(key_heads), "v": randn(HEADS)}
    x["decay"] = -0.1 * torch.rand(batch, length, HEADS, *channels, device="cuda")
    if op != "gla":
        x["beta"] = torch.rand(batch, length, HEADS, device="cuda", dtype=torch.bfloat16)
    return x


@torch.no_grad()
def peer(op, x):
    if op == "gla":
        return chunk_gla(x["q"], x["k"], x["v"], x["decay"])[0]
    function = chunk_kda if op == "kda" else chunk_gated_delta_rule
    return function(x["q"], x["k"], x["v"], x["decay"], x["beta"], use_qk_l2norm_in_kernel=True)[0]


def hard_inputs(op):
    x = inputs_of(op, 1, ERROR_LENGTH)
    yield "random", x
    yield "no decay", x | {"decay": torch.zeros_like(x["decay"])}
    yield "some decays of -100", x | {"decay": x["decay"].where(torch.rand_like(x["decay"]) > 0.05, -100)}
    same = x | {"k": x["k"][:, ::64].repeat_interleave(64, dim=1)}
    yield "one key a chunk", same
    for beta in (1, 2) if "beta" in x else ():
        yield f"beta {beta}", x | {"beta": torch.full_like(x["beta"], beta)}
        yield f"one key a chunk, beta {beta}", same | {"beta": torch.full_like(x["beta"], beta)}


def save(path, tensors):
    header, data = {}, b""
    for name, x in tensors.items():
        raw = x.cpu().contiguous().view(torch.uint8).numpy().tobytes()
        dtype = "BF16" if x.dtype == torch.bfloat16 else "F32"
        header[name] = {"dtype": dtype, "shape": list(x.shape), "data_offsets": [len(data), len(data) + len(raw)]}
        data += raw
    text = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def compare_errors(tide, op):
    with tempfile.TemporaryDirectory() as folder:
        paths = []
        for name, x in hard_inputs(op):
            paths.append(pathlib.Path(folder, f"{op}, {name}"))
            save(paths[-1], x | {"peer": peer(op, x)})
        return subprocess.run([tide, HERE / "delta_rule.lua", *paths]).returncode == 0


def compare_times(tide, op):
    form, sides = CASES[op]
    for batch, length in sides:
        x, case = inputs_of(op, batch, length), form.format(batch, length)
        print(f"{case} only=fwd\tfwd\tfla\t{replay_time(lambda: peer(op, x)):.4f}", flush=True)
        subprocess.run([tide, HERE / "../../examples/bench/ops.lua", "--case", case + " only=fwd"], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tide")
    parser.add_argument("ops", nargs="*", metavar="op", help=", ".join(CASES))
    parser.add_argument("--only", choices=["errors", "times"])
    args = parser.parse_args()
    if unknown := set(args.ops) - set(CASES):
        parser.error(f"unknown op {unknown.pop()}")
    torch.manual_seed(0)
    ops = args.ops or CASES
    agrees = [compare_errors(args.tide, op) for op in ops if args.only != "times"]
    for op in ops if args.only != "errors" else ():
        compare_times(args.tide, op)
    sys.exit(not all(agrees))
