"""Building the C kernels, and calling them on tensors."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import subprocess
import tempfile
import threading
from ctypes import byref, c_int64, c_void_p
from pathlib import Path
from typing import Any, Sequence

import torch
from torch import Tensor

from ..processor import processor

#: The C code's `enum Activation`.
ACTIVATIONS = {None: 0, "erf": 1, "tanh": 2}
#: Attention takes heads whose size is a multiple of this.
HEAD_UNIT = 16
_FLAGS = ("-O2", "-fopenmp", "-shared", "-fPIC")
#: For each precision: the folder of its sources, and its instructions as Linux names them.
_SOURCES = {"fp32": ".", "bf16": "bf16"}
_INSTRUCTIONS = {
    "fp32": ("avx2", "fma"),
    "bf16": ("avx2", "fma", "avx512f", "avx512bw", "avx512vl", "avx512_bf16"),
}
_EITHER = (torch.float32, torch.bfloat16)
_ZEN_3 = 25
_CORES_OF_ONE_CACHE = 8
_HUGE_PAGE = 2 << 20
_own = threading.local()


def suits_processor(precision: str = "fp32") -> bool:
    """Zen 3 in float32 and later ones in bfloat16, within the cores that can share an L3 cache."""
    cpu = processor()
    is_zen_3 = cpu.family == _ZEN_3 and "avx512f" not in cpu.flags  # Zen 4 has the same number.
    suits = {"fp32": is_zen_3, "bf16": "avx512_bf16" in cpu.flags}.get(precision, False)
    return suits and cpu.vendor == "AuthenticAMD" and torch.get_num_threads() <= _CORES_OF_ONE_CACHE


@functools.lru_cache(maxsize=None)
def obstacle(precision: str = "fp32") -> str | None:
    """Why the kernels cannot run in this process, if so. Finding out builds them."""
    if not processor().flags.issuperset(_INSTRUCTIONS[precision]):
        needed = "AVX2 and FMA" if precision == "fp32" else "AVX-512 BF16"
        return f"they need Linux, and a processor with {needed}"
    try:
        _library(precision)
    except subprocess.CalledProcessError as error:
        return f"gcc could not build them: {' '.join(error.stderr.split())[:300]}"
    except FileNotFoundError:
        return "they need gcc, which is not on the PATH"
    except OSError as error:
        return f"they could not be built in {tempfile.gettempdir()} (set TMPDIR): {error}"
    return None


@functools.lru_cache(maxsize=None)
def _library(precision: str) -> Any:
    """A build takes seconds, so there is no cache to go stale or for ranks to fight over.

    torch loads its OpenMP globally, so the kernels run on torch's own threads.
    """
    sources = sorted(map(str, (Path(__file__).parent / _SOURCES[precision]).glob("*.c")))
    instructions = [f"-m{name.replace('_', '')}" for name in _INSTRUCTIONS[precision]]
    with tempfile.TemporaryDirectory(prefix="ipumae-") as folder:
        path = str(Path(folder, "zen.so"))
        command = ["gcc", *_FLAGS, *instructions, *sources, "-o", path, "-lm"]
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
        library = ctypes.CDLL(path)
    library.matmul_scratch.restype = library.attention_scratch.restype = c_int64
    return library


def _address(tensor: Tensor, *dtypes: torch.dtype) -> int:
    if tensor.dtype not in (dtypes or [torch.float32]) or tensor.device.type != "cpu":
        wanted = " or ".join(map(str, dtypes)) or "float32"
        raise TypeError(f"the Zen kernels take CPU {wanted}, not {tensor.device} {tensor.dtype}")
    return tensor.data_ptr()


def _call(precision: str, name: str, *arguments: Any) -> Any:
    """Every function takes 64-bit integers and pointers, and the number of threads last."""
    converted = [
        c_void_p(_address(x)) if isinstance(x, Tensor) else c_int64(x) if isinstance(x, int) else x
        for x in (*arguments, torch.get_num_threads())
    ]
    return getattr(_library(precision), name)(*converted)


def _precision_of(x: Tensor) -> tuple[str, torch.dtype]:
    return ("bf16", x.dtype) if x.dtype == torch.bfloat16 else ("fp32", torch.float32)


def _scratch(count: int) -> Tensor:
    """One buffer for each calling thread, in huge pages. One for each call fragments the heap."""
    if len(getattr(_own, "scratch", ())) < count:
        pages = mmap.mmap(-1, 4 * count + _HUGE_PAGE, mmap.MAP_PRIVATE)
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        whole = torch.frombuffer(pages, dtype=torch.float32)
        _own.scratch = whole[-whole.data_ptr() % _HUGE_PAGE // 4 :]
    return _own.scratch


def _structs(*fields: int) -> Any:
    """The C code's structs hold only 64-bit fields."""
    return byref((c_int64 * len(fields))(*fields))


def matmul(
    a: Tensor,
    b: Tensor,
    base: Tensor | None = None,
    out: Tensor | None = None,
    gelus: tuple[str | None, str | None] = (None, None),
    totals: Tensor | None = None,
) -> Tensor:
    """`base + a @ b.T`, after each operand's GELU if it has one. `totals` gains `a.sum(1)`.

    The operands may have any strides. `base` is a row, or `out` itself.
    """
    shape, length = (len(a), len(b)), a.shape[1]
    out = a.new_empty(shape) if out is None else out
    base = (a.new_zeros(len(b)) if base is None else base).expand(shape)
    fits = a.numel() and b.numel() and b.shape[1] == length and out.shape == shape
    fits = fits and out.is_contiguous() and base[0].is_contiguous()
    if not fits or (totals is not None and (totals.shape, totals.stride()) != (shape[:1], (1,))):
        raise ValueError(f"cannot multiply {a.shape} and {b.shape} into these tensors")
    operands = [
        _structs(_address(x), len(x), *x.stride(), ACTIVATIONS[gelu])
        for x, gelu in zip((a, b), gelus)
    ]
    scratch = _scratch(_call("fp32", "matmul_scratch"))
    _call("fp32", "matmul", *operands, length, base, base.stride(0), out, totals, scratch)
    return out


def matmul_bf16(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out: Tensor,
    gelus: tuple[str | None, str | None] = (None, None),
    totals: Tensor | None = None,
) -> Tensor:
    """As `matmul`, of operands rounded to bfloat16. They and `out` are of that type or float32."""
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    length, rows = a.shape[1], ((bias, b), (totals, a))
    fits = length == b.shape[1] and out.shape == (len(a), len(b)) and out.is_contiguous()
    if not fits or any(
        x is not None and (x.shape, x.stride()) != ((len(y),), (1,)) for x, y in rows
    ):
        raise ValueError(f"cannot multiply {a.shape} and {b.shape} into these tensors")
    left, right, result = (
        _structs(_address(x, *_EITHER), len(x), *x.stride(), ACTIVATIONS[gelu], x.element_size())
        for x, gelu in zip((a, b, out), (*gelus, None))
    )
    scratch = _scratch(sum(_call("bf16", "matmul_scratch", len(x), length) for x in (a, b)))
    _call("bf16", "matmul", left, right, length, bias, result, totals, scratch)
    return out


def gelu_backward(gradient: Tensor, x: Tensor, gelu: str) -> None:
    """Multiply `gradient`, in place, by GELU's derivative at `x`."""
    if gradient.shape != x.shape or not gradient.is_contiguous():
        raise ValueError(f"the gradient must be contiguous, and of shape {x.shape}")
    (precision, dtype), x = _precision_of(x), x.contiguous()
    addresses = (c_void_p(_address(each, dtype)) for each in (gradient, x))
    _call(precision, "gelu_backward", *addresses, x.numel(), ACTIVATIONS[gelu])


def attention(qkv: Sequence[Tensor], out: Tensor, d_qkv: Sequence[Tensor] = ()) -> None:
    """Fill `out`; or, given `d_qkv`, fill those from the gradient in `out`.

    All are [rows, tokens, heads, size], and contiguous within a token.
    """
    (rows, queries, heads, size), keys = qkv[0].shape, qkv[1].shape[1]
    for x, count in zip((out, *qkv, *d_qkv), (queries, *2 * (queries, keys, keys))):
        if size % HEAD_UNIT or x.shape != (rows, count, heads, size) or not x[0, 0].is_contiguous():
            raise ValueError(f"attention cannot take shape {x.shape} with strides {x.stride()}")
    shape, (precision, dtype) = _structs(rows, heads, queries, keys, size), _precision_of(out)
    groups = [
        _structs(*(field for x in group for field in (_address(x, dtype), *x.stride()[:2])))
        for group in (qkv, [out], d_qkv)
        if group
    ]
    scratch = _scratch(_call(precision, "attention_scratch", shape))
    _call(precision, "attention_backward" if d_qkv else "attention", shape, *groups, scratch)
