"""Exchanges tensors between libtide and PyTorch, on the CPU and on the GPU if there is one.

usage: python scripts/compare/dlpack.py build/libtide.so
"""
import ctypes as c
import sys
import threading

import torch
from torch.multiprocessing.reductions import StorageWeakRef

DTYPES = [torch.bool, torch.uint8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64,
          torch.float8_e4m3fn, torch.float8_e5m2]
VIEWS = [lambda x: x, lambda x: x.t(), lambda x: x[1:, 1::2], lambda x: x[2].expand(3, 6), lambda x: x[1, 1], lambda x: x[:0]]


class Tensor(c.Structure):
    _fields_ = [("storage", c.c_void_p), ("data", c.c_void_p), ("dtype", c.c_int), ("device", c.c_int),
                ("rank", c.c_int), ("shape", c.c_int64 * 8), ("stride", c.c_int64 * 8)]


class Memory(c.Structure):
    _fields_ = [("live", c.c_size_t), ("others", c.c_size_t * 4)]


class Argument(c.Structure):
    _fields_ = [("name", c.c_char_p), ("tensor", c.POINTER(Tensor)), ("number", c.c_double), ("others", c.c_int64 * 12)]


tide, python = c.CDLL(sys.argv[1]), c.pythonapi
for function in tide.tide_to_dlpack, tide.tide_from_dlpack, tide.tide_call_named, tide.tide_protect:
    function.restype = c.c_char_p
tide.tide_memory_use.restype = Memory
python.PyCapsule_GetPointer.restype = c.c_void_p
python.PyCapsule_New.restype = c.py_object
FRESH, USED = b"dltensor", b"used_dltensor"  # a capsule keeps a pointer to its name


def check(failure):
    if failure:
        raise RuntimeError(failure.decode())


def from_torch(tensor):
    capsule, x = c.py_object(torch.utils.dlpack.to_dlpack(tensor)), Tensor()
    check(tide.tide_from_dlpack(c.c_void_p(python.PyCapsule_GetPointer(capsule, FRESH)), c.byref(x)))
    python.PyCapsule_SetName(capsule, USED)
    return x


def to_torch(x):
    managed = c.c_void_p()
    check(tide.tide_to_dlpack(c.byref(x), c.byref(managed)))
    return torch.utils.dlpack.from_dlpack(python.PyCapsule_New(managed, FRESH, None))


def call(op, **named):
    arguments = [Argument(name.encode(), c.pointer(value)) if isinstance(value, Tensor)
                 else Argument(name.encode(), None, value) for name, value in named.items()]
    results = (Tensor * 6)()
    check(tide.tide_call_named(op.encode(), (Argument * (len(named) + 1))(*arguments), results))
    return results[0]


def release(*tensors):
    for x in tensors:
        tide.tide_release(c.c_void_p(x.storage))
    check(tide.tide_protect(b"synchronize", tide.tide_synchronize, None))  # deleters run here


def layouts(device):
    for dtype in DTYPES:
        for view in VIEWS:
            theirs = view(torch.randint(0, 100, (4, 6), device=device).to(dtype))
            x = from_torch(theirs)
            copy = call("clone", x=x)
            back, ours = to_torch(x), to_torch(copy)
            assert x.dtype == DTYPES.index(dtype) and ours.dtype == dtype and ours.device == theirs.device
            assert torch.equal(ours, theirs) and torch.equal(back, theirs), (dtype, theirs.stride())
            assert theirs.numel() == 0 or x.data == theirs.data_ptr() == back.data_ptr() and copy.data == ours.data_ptr()
            release(x, copy)


def lifetimes(device):
    theirs = torch.ones(1000, device=device)
    memory, x = StorageWeakRef(theirs.untyped_storage()), from_torch(theirs)
    del theirs
    y = call("mul", x=x, y=3)
    assert not memory.expired()
    release(x)
    assert memory.expired()
    held = [to_torch(y)]
    release(y)
    assert tide.tide_memory_use(y.device).live >= 4000 and held[0].sum().item() == 3000
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    release()
    assert tide.tide_memory_use(y.device).live == 0


def ordering(device):
    """Each side queues long work just before it hands a tensor over."""
    theirs = torch.zeros(2 ** (26 if device == "cuda" else 10), device=device)
    for _ in range(100):
        theirs += 1
    chain = [from_torch(theirs)]
    for _ in range(20):
        chain.append(call("add", x=chain[-1], y=1))
    assert to_torch(chain[-1]).eq(120).all().item()
    release(*chain)


def refusals(device):
    for dtype, name in (torch.int16, "int16"), (torch.complex64, "complex64"):
        try:
            from_torch(torch.zeros(2, dtype=dtype, device=device))
        except RuntimeError as error:
            assert name in str(error), error
        else:
            raise AssertionError(name + " was accepted")


for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
    for test in layouts, lifetimes, ordering, refusals:
        test(device)
        print("ok", device, test.__name__)
