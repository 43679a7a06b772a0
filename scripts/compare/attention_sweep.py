"""Times cuDNN on the shapes that attention_sweep.lua timed, and prints both times and their ratio, the worst first.

usage: attention_sweep.py tide.tsv
"""
import statistics
import sys
import time

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


def prepare(name, which):
    c = {key: int(value) for key, value in (word.split("=") for word in name.split()[1:]) if value.isdigit()}
    shapes = [(c.get("Lq", c["L"]), c["H"], c["D"]), (c["L"], c["Hkv"], c["D"]), (c["L"], c["Hkv"], c.get("Dv", c["D"]))]
    like = {"device": "cuda", "dtype": torch.bfloat16}
    inputs = [torch.randn(c["B"], *shape, requires_grad=which != "fwd", **like) for shape in shapes]
    grad = torch.randn(*inputs[0].shape[:3], shapes[2][2], **like).transpose(1, 2)

    def run():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = torch.nn.functional.scaled_dot_product_attention(
                *(x.transpose(1, 2) for x in inputs), is_causal="causal" in c, enable_gqa=c["H"] != c["Hkv"])
        if which != "fwd":
            torch.autograd.grad(out, inputs, grad)
    return run


def milliseconds(run):
    """Of a replayed graph: the median of three batches of about 4 ms."""
    graph = torch.cuda.CUDAGraph()
    run()
    graph.capture_begin()
    run()
    graph.capture_end()

    def batch(count):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            graph.replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e3 / count

    batch(2)
    count = max(2, int(4 / batch(2)))
    return statistics.median(batch(count) for _ in range(3))


def main():
    rows = []
    torch.cuda.set_stream(torch.cuda.Stream())  # the default one cannot be recorded
    for line in open(sys.argv[1]):
        name, which, _, ours = line.split("\t")
        try:
            theirs = milliseconds(prepare(name, which))
            rows.append((theirs / float(ours), float(ours), theirs, which, name))
        except RuntimeError as error:
            print(f"# cuDNN refuses {name}, {which}: {str(error).splitlines()[0]}")
    for row in sorted(rows):
        print("%.2f\t%.4f\t%.4f\t%s\t%s" % row)
    print(f"# {len(rows)} timings, with a geometric mean of {statistics.geometric_mean(row[0] for row in rows):.2f}")


if __name__ == "__main__":
    main()
