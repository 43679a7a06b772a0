"""Times FlexAttention on the cases of examples/bench/attention_functions.lua, by the same method.

    python scripts/compare/flex_attention.py [CASE ...] [--size D ...]

Prints case, pass, "flex" and milliseconds. Block masks are made before the timing starts.
"""
import argparse
import statistics
import time

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

BATCH, LENGTH, HEADS, REACH, DOCUMENTS = 4, 4096, 16, 64, 6


def block_mask(visible):
    return {"block_mask": create_block_mask(visible, BATCH, None, LENGTH, LENGTH, device="cuda")}


def prefix():
    lengths = torch.arange(1, BATCH + 1, device="cuda", dtype=torch.int32) * 300
    return block_mask(lambda batch, head, query, key: (key < lengths[batch]) | (key <= query))


def relative():
    slopes = torch.arange(1, HEADS + 1, device="cuda") / 4096
    return {"score_mod": lambda score, batch, head, query, key: score + slopes[head] * (key - query)}


def buckets():
    table = torch.randn(HEADS, 2 * REACH + 1, device="cuda")
    return {"score_mod": lambda score, batch, head, query, key:
            score + table[head, (query - key).clamp(-REACH, REACH) + REACH]}


def documents():
    rows = torch.arange(BATCH * LENGTH, device="cuda", dtype=torch.int32).view(BATCH, LENGTH)
    ids = rows // (LENGTH // DOCUMENTS + 7)
    return block_mask(lambda batch, head, query, key: (ids[batch, query] == ids[batch, key]) & (key <= query))


CASES = {case.__name__: case for case in (prefix, relative, buckets, documents)}


def replay_time(work):
    """Records `work` as a graph, and gives the median of seven batches of about 20 ms, with pauses between."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(2):
            work()
    with torch.cuda.graph(graph, stream=side):
        work()

    def mean_of(replays):
        torch.cuda.synchronize()
        time.sleep(0.02)
        began = time.perf_counter()
        for _ in range(replays):
            graph.replay()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - began) / replays

    mean_of(2)
    replays = max(3, int(20 / mean_of(2)))
    return statistics.median([mean_of(replays) for _ in range(7)])


def time_case(name, size):
    torch.compiler.reset()
    attend, options = torch.compile(flex_attention, dynamic=False), CASES[name]()
    q, k, v, grad = (torch.randn(BATCH, HEADS, LENGTH, size, device="cuda", dtype=torch.bfloat16) for _ in range(4))
    inputs = [x.requires_grad_() for x in (q, k, v)]
    passes = {
        "fwd": torch.no_grad()(lambda: attend(*inputs, **options)),
        "fwd+bwd": lambda: torch.autograd.grad(attend(*inputs, **options), inputs, grad),
    }
    for which, work in passes.items():
        print(f"{name} D={size}\t{which}\tflex\t{replay_time(work):.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Times FlexAttention.")
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--size", type=int, nargs="+", default=[128, 64], help="head sizes")
    arguments = parser.parse_args()
    for unknown in set(arguments.cases) - set(CASES):
        parser.error(f"there is no case {unknown}")
    for case in arguments.cases or CASES:
        for head_size in arguments.size:
            try:
                time_case(case, head_size)
            except RuntimeError as error:
                print(f"# {case} D={head_size}: flex refuses: {str(error).splitlines()[0]}", flush=True)
