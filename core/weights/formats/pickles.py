"""Reading what `torch.save` wrote, with an allow-list that is the same on every torch.

torch's own `weights_only` cannot be extended on 2.0.1, and refuses the `argparse.Namespace` and
NumPy scalars in MAE checkpoints. Here those become harmless stand-ins, and no code is imported.
"""

from __future__ import annotations

import collections
import pickle
import re
import tarfile
import types
import warnings
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ....util.errors import UserError
from ....util.io.tensorfile import DamagedFile

_REMEDY = "Where you trust the file, load it yourself and save the model's state_dict() alone."


class Arguments:
    """Stands in for a namespace."""


class _Inert:
    """Stands in for a value that weights do not need."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        pass


class _Forbidden(Exception):
    pass


def _scalar(dtype: _Inert, data: bytes) -> Any:
    code = dtype.arguments[0]
    return np.frombuffer(data, code)[0].item() if re.fullmatch(r"[biuf][1248]", code) else None


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> torch.Tensor:
    return torch._utils._rebuild_tensor(storage, offset, size, stride)


_ALLOWED: dict[str, Any] = {
    "argparse.Namespace": Arguments,
    "types.SimpleNamespace": Arguments,
    "collections.OrderedDict": collections.OrderedDict,
    "collections.Counter": lambda *_: {},
    "collections.defaultdict": lambda *_: {},
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
}
_UNUSED = re.compile(
    r"numpy\.(dtype|ndarray|_?core\.multiarray\._reconstruct)"
    r"|(builtins|__builtin__)\.(set|frozenset|bytes|bytearray|complex|x?range|dict|list|int|long)"
    r"|pathlib\.(_local\.)?(Pure)?(Posix|Windows)?Path"
    r"|torch\.(Size|Tensor|device|b?float\d+|u?int\d+|bool)"
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if full in _ALLOWED:
            return _ALLOWED[full]
        if _UNUSED.fullmatch(full):
            return _Inert
        raise _Forbidden(full)


class _Pickle(types.ModuleType):
    """The part of the pickle module that `torch.load` calls."""

    Unpickler = _Unpickler

    @staticmethod
    def load(file: Any, **options: Any) -> Any:
        return _Unpickler(file, **options).load()


def read(path: Path) -> Any:
    try:
        _refuse_other_loaders(path)
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of the unpickling that we restrict.
            return torch.load(file, "cpu", pickle_module=_Pickle("allowed"), weights_only=False)
    except _Forbidden as error:
        raise UserError(
            f"{path} holds a Python object, {error}, and loading it could run code. {_REMEDY}"
        ) from None
    except (UserError, MemoryError):
        raise
    except Exception as error:  # A broken pickle can raise anything.
        cause = str(error).partition("\n")[0][:120] or type(error).__name__
        raise DamagedFile(path, f"torch cannot read it ({cause})") from error


def _refuse_other_loaders(path: Path) -> None:
    """`torch.load` hands these two formats to readers that the allow-list does not cover."""
    with path.open("rb") as file:
        is_zip = file.read(2) == b"PK"
    if is_zip:
        with zipfile.ZipFile(path) as archive:
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise UserError(f"{path} is a TorchScript program, not weights. {_REMEDY}")
    elif tarfile.is_tarfile(path):
        raise UserError(f"{path} is a tar archive, not weights. Unpack it first.")
