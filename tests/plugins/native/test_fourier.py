import numpy as np
import pytest
from onnx.helper import make_node

from ortcore.testing import make_model
from tests.plugins.native.support import assert_same_bits, random, run, run_every_way, session


def dft(x, length, **attributes):
    node = make_node("DFT", ["x", "length"], ["y"], **{"axis": 1, **attributes})
    return make_model([node], {"x": x}, ["y"], {"length": np.array(length)}, opset=17), {"x": x}


def stft(x, window, step):
    node = make_node("STFT", ["x", "step", "window"], ["y"])
    constants = {"step": np.array(step), "window": window}
    return make_model([node], {"x": (x.dtype, [None, None, 1])}, ["y"], constants), {"x": x}


def joined(pairs):
    return pairs.astype(np.float64) @ np.array([1, 1j])[: pairs.shape[-1]]


def assert_close(y, expected):
    assert y.shape[:-1] == expected.shape
    assert abs(joined(y) - expected).max() <= 8 * np.finfo(y.dtype).eps * abs(expected).max()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("length", [1, 2, 3, 8, 45, 60, 77, 400, 31 * 14, 8192])
def test_a_signal_is_cut_or_padded_to_any_length(length, dtype):
    x = random(3, 60, 5, 2, dtype=dtype)
    assert_close(*run(*dft(x, length)), np.fft.fft(joined(x), length, 1))


@pytest.mark.parametrize("parts", [1, 2])
def test_inverse(parts):
    x = random(2, 3, 30, parts)
    assert_close(*run(*dft(x, 30, axis=-2, inverse=1)), np.fft.ifft(joined(x)))


@pytest.mark.parametrize("length", [1, 2, 9, 16, 21, 40])
def test_a_onesided_inverse_is_real(length):
    x = random(9, 9, 2)
    assert_close(*run(*dft(x, length, inverse=1, onesided=1)), np.fft.irfft(joined(x), length))


def test_a_frame_has_the_same_bits_in_any_batch_and_its_real_bins_are_real():
    x, window = random(2, 3000, 1), random(420)
    model, feed = stft(x, window, 160)
    (y,) = run_every_way(model, feed)
    frames = np.lib.stride_tricks.sliding_window_view(joined(x).real, 420, 1)[:, ::160]
    assert_close(y, np.fft.rfft(frames * window))
    assert not y[:, :, [0, -1], 1].view(np.uint32).any()
    assert_same_bits(run(model, {"x": x[1:, 320:740]}), [y[1:, 2:3]])
    with pytest.raises(Exception, match="does not fit"):
        run(model, {"x": x[:, :419]})


def test_the_weak_bins_of_a_steady_frame_keep_their_phase():
    x, window = np.full((1, 20, 1), 0.03, np.float32), np.float32(np.hanning(21)[:20] + 1e-8)
    (y,) = run(*stft(x, window, 5))
    expected = np.fft.rfft(joined(x).real * window)
    np.testing.assert_allclose(joined(y)[0], expected, rtol=1e-5, atol=1e-15)


@pytest.mark.parametrize(("length", "reason"), [(74, "prime factor"), (16384, "above 8192")])
def test_lengths_that_would_be_slow_are_refused(length, reason):
    model, _ = dft(random(1, 8, 1), length)
    with pytest.raises(Exception, match=reason):
        session(model)
