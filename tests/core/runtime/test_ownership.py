import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ortcore.api.memories import HostMemory
from ortcore.contract.memory import Device, Transfers
from ortcore.runtime import ownership


def drawn(rng, owners):
    """An owner, a view of one, or a view that NumPy cannot trace to its owner."""
    owner = owners[rng.integers(len(owners))]
    start = rng.integers(len(owner))
    view = owner[start : start + rng.integers(4) : rng.choice([1, 1, 2])]
    return [owner, view, np.asarray(memoryview(view)), owner[::-1]][rng.integers(4)]


@pytest.mark.parametrize("count", [1, 2, 3, 20])
def test_outputs_share_memory_with_nothing(count):
    rng = np.random.default_rng(count)
    for _ in range(200):
        owners = [rng.random(8) for _ in range(2 * count)]
        inputs, outputs = ([drawn(rng, owners) for _ in range(count)] for _ in range(2))
        results = ownership.owned(outputs, [a.view() for a in inputs])
        for position, (result, output) in enumerate(zip(results, outputs)):
            assert_array_equal(result, output)
            assert result.flags.carray
            # An owner is fresh memory, of which the caller's inputs cannot be views.
            others = results[:position] if result.base is None else [*results[:position], *inputs]
            assert not any(np.shares_memory(result, other) for other in others)


def test_outputs_that_are_apart_are_not_copied():
    arena = np.zeros(400)
    outputs = [*np.split(arena, 40), np.ones(3)]
    assert all(new is old for new, old in zip(ownership.owned(outputs, [np.ones(3)]), outputs))


def test_the_work_grows_linearly_with_inputs_and_outputs(monkeypatch):
    looks = []
    for owner, name in ((np, "may_share_memory"), (ownership, "_bounds")):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, real=real: looks.append(1) or real(*a))
    ownership.owned(np.split(np.zeros(400), 200), np.split(np.zeros(400), 200))
    assert len(looks) == 400


class Addressed(HostMemory):
    """Stands for a device whose arrays have strides, as CuPy's do."""

    device = Device("strided")


def test_a_devices_strided_input_is_never_taken_for_the_buffer():
    block, transfers = np.zeros((4, 4)), Transfers([Addressed()])
    assert ownership.writable_buffers({"y": block}, [block.view()], transfers)
    assert not ownership.writable_buffers({"y": block}, [block.T], transfers)
    assert not ownership.writable_buffers({"y": block[3]}, [block[:, 0]], transfers)
