"""Compiling a kernel. This needs no GPU.

CuPy's compiler is not used because it always flushes denormal numbers to zero.
"""

import ctypes
from collections.abc import Sequence

from ortcore.plugin import EPFail
from ortcore_cuda.kernels import Source
from ortcore_cuda.native.library import INSTALL, INT, POINTER, Interface, Library, LibraryError

INTERFACE = Interface(
    "nvrtc",
    "NVRTC",
    "nvrtcGetErrorString",
    {
        "nvrtcVersion": [POINTER, POINTER],
        "nvrtcGetNumSupportedArchs": [POINTER],
        "nvrtcGetSupportedArchs": [POINTER],
        "nvrtcCreateProgram": [POINTER, POINTER, POINTER, INT, POINTER, POINTER],
        "nvrtcDestroyProgram": [POINTER],
        "nvrtcCompileProgram": [POINTER, INT, POINTER],
        **{
            f"nvrtcGet{kind}{size}": [POINTER, POINTER]
            for kind in ("ProgramLog", "CUBIN", "PTX")
            for size in ("", "Size")
        },
    },
)


class Compiler:
    """Compiles for a compute capability, such as 90."""

    def __init__(self, capability: int) -> None:
        self._library = Library(INTERFACE)
        major, minor = INT(), INT()
        self._library.call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        self.version = f"{major.value}.{minor.value}"
        older = [known for known in self._capabilities() if known <= capability]
        if not older:
            raise EPFail(
                f"the GPU has compute capability {capability / 10}, which CUDA {self.version} "
                "no longer supports."
            )
        # A GPU newer than NVRTC gets PTX, which its driver compiles.
        self._output_kind = "CUBIN" if capability in older else "PTX"
        self.target = f"sm_{capability}" if capability in older else f"compute_{max(older)}"
        self._headers = _header_directory()

    def _capabilities(self) -> list[int]:
        count = INT()
        self._library.call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        known = (INT * count.value)()
        self._library.call("nvrtcGetSupportedArchs", known)
        return list(known)

    def options(self, source: Source) -> list[str]:
        # Without contraction, a fused chain rounds exactly as its operators would one by one.
        contract = "false" if source.name == "elementwise" else "true"
        return ["--std=c++17", f"--gpu-architecture={self.target}", f"--fmad={contract}"]

    def compile(self, source: Source, extra_options: Sequence[str] = ()) -> bytes:
        options = [*self.options(source), f"--include-path={self._headers}", *extra_options]
        program, name = POINTER(), f"{source.name}.cu".encode()
        call = self._library.call
        call("nvrtcCreateProgram", ctypes.byref(program), source.text.encode(), name, 0, None, None)
        try:
            encoded = (ctypes.c_char_p * len(options))(*map(str.encode, options))
            call("nvrtcCompileProgram", program, len(options), encoded)
            return self._fetch(program, self._output_kind)
        except LibraryError as error:
            log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise EPFail(f"The kernel {source.name}.cu did not compile: {error}\n{log}") from None
        finally:
            call("nvrtcDestroyProgram", ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, kind: str) -> bytes:
        size = ctypes.c_size_t()
        self._library.call(f"nvrtcGet{kind}Size", program, ctypes.byref(size))
        content = ctypes.create_string_buffer(size.value)
        self._library.call(f"nvrtcGet{kind}", program, content)
        return content.raw


def _header_directory() -> str:
    from cuda.pathfinder import find_nvidia_header_directory

    if directory := find_nvidia_header_directory("cudart"):
        return str(directory)
    raise EPFail(f"the CUDA runtime's headers are missing; {INSTALL}.")
