"""The double of CuPy's arrays: NumPy inside, with only what CuPy has and accepts."""

import math
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from tests.plugins.cuda.double import cuda, machine
from tests.plugins.cuda.double.machine import host_view

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_DLPACK_CUDA = 2
# What only moves elements. Everything else is compiled with -ftz=true.
_MOVERS = {
    *("indexing", "assignment", "reshape", "transpose", "copy", "ravel", "flatten", "squeeze"),
    *("swapaxes", "take", "repeat", "fill", "where", "concatenate", "stack", "flip", "roll"),
    *("expand_dims", "moveaxis", "broadcast_to", "tile", "pad", "take_along_axis", "copyto"),
    *("put_along_axis", "split", "ascontiguousarray", "atleast_1d", "full"),
}
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905


def _check_dtype(dtype):
    if dtype.kind not in "biufc" or dtype.type.__module__ != "numpy":
        raise ValueError(f"NotSupported dtype {dtype}")


class ndarray:
    __module__ = "cupy"
    __array_ufunc__ = None

    def __init__(self, shape, dtype=float, memptr=None):
        dtype = np.dtype(dtype)
        if min(shape, default=0) < 0:
            raise ValueError("Negative dimensions are not allowed")
        if memptr is None:
            _check_dtype(dtype)
        self.data = memptr or cuda.alloc(math.prod(shape) * dtype.itemsize)
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        self._host, self.base = host_view(self.data.ptr, shape, strides, dtype), None

    def _viewed(self, host):
        view = object.__new__(ndarray)
        offset = host.ctypes.data - self.data.mem.ptr if host.size else 0
        view.data, view._host = cuda.MemoryPointer(self.data.mem, offset), host
        view.base = self if self.base is None else self.base
        return view

    shape = property(lambda self: self._host.shape)
    dtype = property(lambda self: self._host.dtype)
    strides = property(lambda self: self._host.strides)
    ndim = property(lambda self: self._host.ndim)
    size = property(lambda self: self._host.size)
    nbytes = property(lambda self: self._host.nbytes)
    itemsize = property(lambda self: self._host.itemsize)
    T = property(lambda self: self._viewed(self._host.T))
    device = property(lambda self: cuda.Device(self.data.device_id))

    @property
    def flags(self):
        flags = self._host.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def get(self):
        machine.current.wait("download")
        return self._host.copy()

    def set(self, arr):
        if not isinstance(arr, np.ndarray) or arr.dtype != self.dtype:
            raise TypeError("Only a numpy.ndarray of the same type can be set to cupy.ndarray")
        if arr.shape != self.shape:
            raise ValueError("Shape mismatch")
        if not (self.flags.c_contiguous or self.flags.f_contiguous):
            raise RuntimeError("Cannot set to non-contiguous array")
        if machine.current.current_stream().captured is not None:
            raise RuntimeError("the current stream is capturing, so H2D transfers are disallowed")
        host, staged = self._host, arr.copy()
        machine.current.submit("upload", lambda: np.copyto(host, staged))

    def view(self, dtype=None):
        return self._viewed(self._host.view(dtype))

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __getitem__(self, index):
        index = _subscript(index)
        if not any(isinstance(part, ndarray | np.ndarray | list) for part in index):
            return self._viewed(self._host[index if ... in index else (*index, ...)])
        return call("indexing", lambda x: x[_on_host(index)], (self,), {})

    def __setitem__(self, index, value):
        if isinstance(value, np.ndarray) and value.ndim == 0:
            value = value[()]
        index = _subscript(index)
        call("assignment", lambda x, v: _assign(x, _on_host(index), v), (self, value), {})

    def __dlpack_device__(self):
        return _DLPACK_CUDA, self.data.device_id

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return SimpleNamespace(array=self)


def _subscript(index):
    return index if isinstance(index, tuple) else (index,)


def _on_host(index):
    if any(isinstance(part, ndarray) and part.dtype == bool for part in index):
        machine.current.wait("wait")
    return tuple(part._host if isinstance(part, ndarray) else part for part in index)


def _assign(x, index, value):
    """Of several writes to one element CuPy may keep any. Here it is the first, unlike in NumPy."""
    if not any(isinstance(part, np.ndarray) for part in index):
        x[index] = value
        return
    places = np.arange(x.size).reshape(x.shape)[index]
    x.flat[places.ravel()[::-1]] = np.broadcast_to(value, places.shape).ravel()[::-1]


def _flushed(value, *, in_place=False):
    """`value` with float32's denormal numbers as zeros."""
    if not isinstance(value, np.ndarray | np.generic) or value.dtype != np.float32:
        return value
    is_denormal = (abs(value) < np.finfo(np.float32).tiny) & (value != 0)
    if not is_denormal.any():
        return value
    value = np.asarray(value) if in_place else np.array(value)
    value[is_denormal] *= 0
    return value


def call(name, function, arguments, keywords, *, needs_array=True):
    """Run a NumPy function as CuPy would its own: on device arrays and scalars alone."""
    seen = []

    def unwrapped(value):
        if isinstance(value, ndarray):
            if value.data.device_id != machine.current.thread.device:
                raise ValueError("The device where the array resides is not the current device")
            seen.append(value)
            return value._host
        if isinstance(value, np.ndarray):
            raise TypeError(f"{name}: NotSupported type <class 'numpy.ndarray'>")
        return type(value)(map(unwrapped, value)) if type(value) in (list, tuple) else value

    def wrapped(result):
        if isinstance(result, list | tuple):
            return type(result)(map(wrapped, result))
        if result is None or result is NotImplemented:
            return result
        result = np.asarray(result)
        for given in seen:
            if result is given._host:
                return given
            if np.may_share_memory(result, given._host):
                return given._viewed(result)
        array = ndarray(result.shape, result.dtype)
        machine.current.drain()
        array._host[...] = result
        return array

    given = unwrapped(tuple(arguments)), {key: unwrapped(value) for key, value in keywords.items()}
    if needs_array and not seen:
        raise TypeError(f"{name} needs a cupy.ndarray")
    if machine.current.current_stream().captured is not None:
        raise NotImplementedError("the double captures only kernels and library calls")
    with machine.current.lock, np.errstate(all="ignore"):
        machine.current.submit("cupy", lambda: None)
        machine.current.drain()
        operands, named = given
        if name in _MOVERS or (name == "astype" and operands[0].dtype == operands[1]):
            return wrapped(function(*operands, **named))
        is_update = name.startswith("i") and name[1:] in _OPERATORS
        operands = [_flushed(x, in_place=is_update and not at) for at, x in enumerate(operands)]
        return wrapped(_flushed(function(*operands, **named), in_place=True))


def _limited(name, function, parameters, *, needs_array=True):
    """`function` with only the listed parameters, in that order."""

    def limited(*arguments, **keywords):
        if len(arguments) > (*parameters, "*").index("*") or not keywords.keys() <= set(parameters):
            raise TypeError(f"{name}() takes only {parameters}, not {arguments} and {keywords}")
        if keywords.get("kind") not in (None, "stable"):
            raise ValueError("kind can only be None or 'stable'")
        if isinstance(function, np.ufunc) and any(isinstance(a, list | tuple) for a in arguments):
            raise TypeError(f"{name}: NotSupported type <class 'list'>")
        return call(name, function, arguments, keywords, needs_array=needs_array)

    return limited


def _table(text):
    entries = (entry.partition("(") for entry in text.replace(")", ");").split(";"))
    return {name.strip(): tuple(rest.rstrip(")").split()) for name, _, rest in entries if rest}


# What is here is checked against the real CuPy in test_real_libraries.py.
METHODS = _table("""
    astype(dtype order casting subok copy) copy(order) ravel(order) flatten(order) squeeze(axis)
    swapaxes(axis1 axis2) take(indices axis) repeat(repeats axis) clip(min max out) nonzero()
    sum(axis dtype out keepdims) prod(axis dtype out keepdims) mean(axis dtype out keepdims)
    max(axis out keepdims) min(axis out keepdims) any(axis out keepdims) all(axis out keepdims)
    argmax(axis out) cumsum(axis dtype) argsort(axis kind) fill(value)
""")
# Parameters after a star can only be given by name.
FUNCTIONS = _table("""
    where(condition x y) concatenate(tup axis) stack(tup axis) flip(a axis) roll(a shift axis)
    expand_dims(a axis) moveaxis(a source destination) broadcast_to(array shape) tile(A reps)
    pad(array pad_width mode) take_along_axis(a indices axis) copyto(dst src) partition(a kth)
    put_along_axis(arr indices values axis) argmax(a axis * keepdims) argmin(a axis * keepdims)
    cumsum(a axis dtype) cumprod(a axis dtype) zeros_like(a dtype) ones_like(a dtype)
    empty_like(prototype dtype) clip(a a_min a_max out) nonzero(a) flatnonzero(a) count_nonzero(a)
    split(ary indices_or_sections axis) ascontiguousarray(a dtype) searchsorted(a v side)
""")
VARIADIC = {"atleast_1d": (), "ix_": (), "meshgrid": ("indexing",), "einsum": ("optimize",)}
CREATORS = _table("""
    arange(start stop step dtype) zeros(shape dtype) ones(shape dtype) empty(shape dtype)
    full(shape fill_value dtype) linspace(start stop num)
""")
UFUNCS = (
    *("abs", "add", "subtract", "multiply", "divide", "maximum", "minimum", "fmax", "fmin"),
    *("exp", "expm1", "log", "log1p", "sqrt", "square", "tanh", "power", "copysign", "matmul"),
    *("floor", "ceil", "rint", "isnan", "isfinite", "logaddexp"),
)


def _method(name):
    return lambda x, *arguments, **keywords: getattr(x, name)(*arguments, **keywords)


for _name, _parameters in METHODS.items():
    setattr(ndarray, _name, _limited(_name, _method(_name), ("self", *_parameters)))
for _name in ("reshape", "transpose"):
    setattr(
        ndarray, _name, lambda x, *sizes, _name=_name: call(_name, _method(_name), (x, *sizes), {})
    )
for _name in (
    *(side + stem for stem in _OPERATORS for side in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge"),
):
    setattr(ndarray, f"__{_name}__", _limited(_name, _method(f"__{_name}__"), ("self", "other")))
for _name in ("neg", "abs", "invert"):
    setattr(ndarray, f"__{_name}__", _limited(_name, _method(f"__{_name}__"), ("self",)))


def asarray(a, dtype=None):
    if isinstance(a, ndarray):
        return a if dtype is None else a.astype(dtype, copy=False)
    host = np.asarray(a, dtype)
    array = ndarray(host.shape, host.dtype)
    array.set(host)
    return array


def from_dlpack(array):
    kind, device_id = array.__dlpack_device__()
    if kind != _DLPACK_CUDA:
        raise TypeError("CPU arrays cannot be directly imported to CuPy.")
    with cuda.Device(device_id):
        exported = array.__dlpack__(stream=machine.current.current_stream().ptr or 1).array
    return exported._viewed(exported._host)


def namespace():
    return {
        "ndarray": ndarray,
        "asarray": asarray,
        "from_dlpack": from_dlpack,
        **{n: _limited(n, getattr(np, n), (*"abcdefgh", "*", *p)) for n, p in VARIADIC.items()},
        **{name: _limited(name, getattr(np, name), p) for name, p in FUNCTIONS.items()},
        **{n: _limited(n, getattr(np, n), p, needs_array=False) for n, p in CREATORS.items()},
        **{
            name: _limited(name, getattr(np, name), ("x1", "x2", "out", "dtype")) for name in UFUNCS
        },
    }
