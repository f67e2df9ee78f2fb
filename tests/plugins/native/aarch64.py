"""A model's AArch64 code under qemu: the driver, its tables and its kernels, linked alone."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np

from ortcore.graph.model import load
from ortcore.planning.preparation import make_context, prepare
from ortcore.planning.settings import Settings
from ortcore_native import target
from ortcore_native.compiler import Kernel, object_file
from ortcore_native.kernels import driver, pool
from ortcore_native.lowering.assembler import assemble, packed_constants
from ortcore_native.pipeline import lowered
from ortcore_native.runtime.layout import Header, Pool

QEMU = shutil.which("qemu-aarch64-static") or shutil.which("qemu-aarch64")
ASSEMBLER, LINKER = (shutil.which(f"aarch64-linux-gnu-{tool}") for tool in ("as", "ld"))

# Calls the driver with each tuple of arrays in turn, and prints the outputs. Memory is never freed.
_START = """
    .text
    .global _start
_start:
    ldr x19, =tuples
1:  ldr x0, =registers
    ldr x1, [x19], #8
    bl {drive}
    cmp x0, #0
    b.gt 1b
    b.lt 2f
    mov x0, #1
    ldr x1, =outputs
    ldr x2, ={size}
    mov x8, #64
    svc #0
    mov x0, #0
2:  cmp x0, #0
    cset x0, ne
    mov x8, #93
    svc #0
allocate:
    ldr x1, =top
    ldr x2, [x1]
    add x0, x0, x2
    str x0, [x1]
    mov x0, x2
free:
    ret
    .ltorg
    .bss
    .balign 64
heap: .skip 1 << 28
pool: .skip 8 * {pool}
arguments: .skip 8 * 4096
outputs: .skip {size}
    .data
top: .quad heap
"""


def image_for(model, cpu):
    graph = prepare(load(model), Settings(), make_context(Settings())).graph
    image = assemble(lowered(graph, cpu))
    return replace(image, constants=packed_constants(image))


def run(model, inputs, like, cpu_name, folder):
    """The outputs' bytes. `like` has their shapes and types. The model must have no If."""
    cpu = target.named(cpu_name, "aarch64-unknown-linux-gnu")
    image = image_for(model, cpu)
    drive, dispatch = Kernel(driver.drive), Kernel(pool.dispatch)
    starts = np.cumsum([0, *(array.nbytes for array in like)]).tolist()
    lines = [_START.format(drive=drive.symbol(cpu), size=starts[-1], pool=Pool.RECORDS)]

    def words(items):
        lines.append(
            f".balign 8\n{(name := f'data{len(lines)}')}: .quad {', '.join(map(str, items))}"
        )
        return name

    def data(array):
        (folder / (name := f"data{len(lines)}")).write_bytes(array.tobytes())
        lines.append(f'.balign 64\n{name}: .incbin "{folder / name}"')
        return name

    def array_object(address, array):
        head = [0] * (object.__basicsize__ // 8 - 1)
        fields = [address, array.ndim, words([*array.shape, 0]), 0, 0, array.dtype.num, 0x101]
        return words([*head, 1, *fields])

    groups = [[array_object(data(array), array) for array in inputs]]
    for _, group in sorted(image.outputs.items()):
        places = [slot.position for slot in group]
        groups.append([array_object(f"outputs + {starts[n]}", like[n]) for n in places])
    tuples = [words([*[0] * (tuple.__basicsize__ // 8), *group]) for group in groups]
    registers = dict(enumerate(image.registers.tolist()))
    registers |= {n: kernel.symbol(cpu) for n, kernel in image.kernels.items()}
    registers |= {n: data(array) for n, array in image.constants.items()}
    registers |= {n: dtype.num for n, dtype in image.dtypes.items()}
    registers |= {
        Header.RESUME_AT: 1,
        Header.CODE: data(image.code),
        Header.POOL: "pool",
        Header.DISPATCH: dispatch.symbol(cpu),
        Header.THREADS: 1,
        Header.WORK_BETWEEN_PAUSES: 2**62,
        Header.ALLOCATE: "allocate",
        Header.FREE: "free",
        Header.ALIGNMENT: 64,
        Header.ARRAY_TYPE: 1,
        Header.ARGUMENTS: "arguments",
    }
    lines.append(f".set tuples, {words(tuples)}\n.set registers, {words(registers.values())}")

    (folder / "start.s").write_text("\n".join(lines) + "\n")
    objects = [folder / "start.o"]
    for kernel in {drive, dispatch, *image.kernels.values()}:
        objects.append(folder / f"{kernel.symbol(cpu)}.o")
        objects[-1].write_bytes(object_file(kernel, cpu))
    subprocess.run([ASSEMBLER, folder / "start.s", "-o", objects[0]], check=True)
    # With no library, so that a kernel which needs one fails here.
    subprocess.run([LINKER, "-static", *objects, "-o", folder / "model"], check=True)
    with (folder / "outputs").open("wb") as file:
        subprocess.run([QEMU, "-cpu", "max", folder / "model"], stdout=file, check=True)
    raw = (folder / "outputs").read_bytes()
    return [
        np.frombuffer(raw[a:b], x.dtype).reshape(x.shape)
        for a, b, x in zip(starts, starts[1:], like)
    ]
