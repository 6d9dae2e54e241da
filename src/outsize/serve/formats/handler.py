"""Serve a `handler.py`: the user's own code around a model, or in place of one."""

import importlib.util
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from outsize.errors import BundleError, StorageError
from outsize.serve.codes import Code, ServingError
from outsize.serve.formats import find_model
from outsize.serve.formats.torch_process import prepare, running, to_array
from outsize.serve.servable import (
    DEFAULT_SIGNATURE,
    DTYPE_NAMES,
    DTYPES,
    Array,
    Arrays,
    Interface,
    Port,
    Signature,
)
from outsize.serve.settings import Loading
from outsize.suggestions import unknown

_EXAMPLE = '{"text": ("string", [None])}'


def load(folder: Path, loading: Loading) -> "HandlerServable":
    device, path = prepare(loading), find_model(folder, loading.contents.file).path.absolute()
    sys.dont_write_bytecode = True  # A version whose folder changes is taken for another.
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location("handler", path)
    assert spec is not None and spec.loader is not None  # noqa: PT018
    module = sys.modules["handler"] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        if not callable(getattr(kind := getattr(module, "Handler", None), "predict", None)):
            raise _unfit("it must define a class Handler, with a method predict(self, inputs).")
        with running(device):
            handler = kind(path.parent, device)  # type: ignore[misc]
    except ServingError:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        is_damage = isinstance(error, BundleError | StorageError)
        code = Code.DATA_LOSS if is_damage else Code.FAILED_PRECONDITION
        raise ServingError(code, _located(error, path.parent)) from error
    return HandlerServable(handler, path.parent, device)


class HandlerServable:
    def __init__(self, handler: Any, folder: Path, device: torch.device) -> None:
        self._handler, self._folder, self._device = handler, folder, device
        signature = Signature(_ports(handler, "inputs"), _ports(handler, "outputs"))
        self._outputs = {port.name: port for port in signature.outputs}
        is_by_row = bool(getattr(handler, "independent_rows", False))
        self.interface = Interface(
            "outsize_handler", {DEFAULT_SIGNATURE: signature}, is_by_row, is_proven=False
        )

    def warm(self) -> None:
        """Its `__init__` has had the chance."""

    def predict(self, signature: str, inputs: Arrays, outputs: tuple[str, ...]) -> Arrays:
        own = {name: a if a.flags.writeable else a.copy() for name, a in inputs.items()}
        try:
            with running(self._device), torch.no_grad():
                results = self._handler.predict(own)
        except ServingError:
            raise
        except (Exception, SystemExit) as error:
            if _blames_inputs(error):
                message = f"the handler refuses these inputs: {error}"
                raise ServingError(Code.INVALID_ARGUMENT, message) from error
            traceback.print_exc()
            code = Code.DATA_LOSS if isinstance(error, StorageError) else Code.INTERNAL
            raise ServingError(code, _located(error, self._folder)) from error
        if not isinstance(results, Mapping):
            raise _wrong(f"a {type(results).__name__}, not a dictionary of arrays by name")
        for name in outputs:
            if name not in results:
                raise _wrong(f'no output "{name}", only {", ".join(map(str, results)) or "{}"}')
        return {name: _as_declared(results[name], self._outputs[name]) for name in outputs}


def _blames_inputs(error: BaseException) -> bool:
    """Decoders such as Pillow's raise an `OSError` that, unlike the system's, has no number."""
    if isinstance(error, OSError):
        return error.errno is None and not isinstance(error, ConnectionError | TimeoutError)
    return isinstance(error, ValueError | IndexError)


def _located(error: BaseException, folder: Path) -> str:
    """With the last line of the version's own code that it passed through."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if Path(frame.filename).is_relative_to(folder)]
    place = f"{Path(own[-1].filename).name}, line {own[-1].lineno}" if own else "handler.py"
    return f"{place}: {type(error).__name__}: {error}"


def _ports(handler: Any, side: str) -> tuple[Port, ...]:
    declared = getattr(handler, side, None)
    if not (isinstance(declared, Mapping) and declared):
        raise _unfit(f"Handler.{side} must give each name a type and a shape, as in {_EXAMPLE}.")
    return tuple(_port(name, entry, side) for name, entry in declared.items())


def _port(name: object, entry: Any, side: str) -> Port:
    sizes: tuple[int | None, ...] | None
    match name, entry:
        case str(), [dtype, [*shape]] if all(n is None or isinstance(n, int) for n in shape):
            sizes = tuple(None if size is None or size < 0 else size for size in shape)
        case str(), [dtype, None]:
            sizes = None
        case _:
            raise _unfit(f"Handler.{side} has {name!r}: {entry!r}. Write it as in {_EXAMPLE}.")
    if dtype in (str, bytes, "str", "bytes"):
        dtype = "string"
    elif not isinstance(dtype, str):
        dtype = getattr(dtype, "__name__", str(dtype).removeprefix("torch."))
    if dtype not in DTYPES:
        raise _unfit(f"in Handler.{side}, {unknown('type', dtype, DTYPES)}")
    return Port(str(name), dtype, sizes)


def _as_declared(result: Any, port: Port) -> Array:
    try:
        if port.dtype == "string":
            array = _as_strings(result)
        else:
            array = to_array(result) if isinstance(result, torch.Tensor) else np.asarray(result)
            array = _as_numbers(array, DTYPES[port.dtype])
    except (OverflowError, TypeError, ValueError) as error:
        raise _wrong(f'output "{port.name}" that is not {port}: {error}') from None
    if not port.fits(array.shape):
        raise _wrong(f'output "{port.name}" of shape {list(array.shape)}, but declares {port}')
    return array


def _as_strings(result: Any) -> Array:
    given = np.asarray(result, object)
    values = [value.encode() if isinstance(value, str) else value for value in given.flat]
    for value in values:
        if not isinstance(value, bytes):
            raise TypeError(f"it holds a {type(value).__name__}")
    return np.fromiter(map(bytes, values), object, len(values)).reshape(given.shape)


def _as_numbers(array: Array, dtype: np.dtype[Any]) -> Array:
    """Floats are rounded to their declared width. No other value may change."""
    if array.dtype == dtype:
        return array
    if array.dtype not in DTYPE_NAMES or array.dtype.hasobject:
        raise TypeError("it does not hold numbers")
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    changed = cast != array if dtype.kind in "biu" else np.isinf(cast) & ~np.isinf(array)
    if changed.any():
        raise ValueError(f"it holds {array[changed][0]}")
    return cast


def _unfit(cause: str) -> ServingError:
    return ServingError(Code.FAILED_PRECONDITION, f"handler.py: {cause}")


def _wrong(what: str) -> ServingError:
    return ServingError(Code.INTERNAL, f"handler.py: predict returned {what}.")
