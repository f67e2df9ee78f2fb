"""A network in PyTorch's eager mode: the peer where ONNX Runtime has no CUDA provider."""

import torch
from torch.nn import functional


def _attention(q, k, v, mask=None, *, heads, width):
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    mask = None if mask is None else mask.to(q.dtype)
    return functional.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)


def _mask(flags, causal):
    visible = flags[:, None, None] > 0
    if causal:
        visible = visible.expand(-1, -1, flags.shape[1], -1).tril()
    return torch.where(visible, 0.0, -10000.0)


def _tokens(patches, first, positions):
    rows = patches.flatten(2).transpose(1, 2)
    return torch.cat([first.expand(len(rows), -1, -1), rows], 1) + positions


_LAYERS = {
    "add": torch.add,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "linear": lambda x, weight, bias: functional.linear(x, weight.T, bias),
    "norm": lambda x, gamma, beta: functional.layer_norm(x, gamma.shape, gamma, beta),
    "embed": functional.embedding,
    "positions": lambda ids: torch.arange(ids.shape[1], device=ids.device),
    "mask": _mask,
    "attention": _attention,
    "conv": lambda x, kernel, bias, stride, pad: functional.conv2d(x, kernel, bias, stride, pad),
    "max_pool": lambda x: functional.max_pool2d(x, 3, 2, 1),
    "average": lambda x: x.mean((2, 3)),
    "tokens": _tokens,
    "first_token": lambda x: x[:, 0],
}


def to_torch(network, dtype, tf32, device="cuda"):
    """A function from a feed of NumPy arrays to a list of them."""
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.backends.cudnn.benchmark = True
    layers = [
        (layer, [torch.from_numpy(array.astype(dtype)).to(device) for array in layer.weights])
        for layer in network.layers
    ]

    @torch.inference_mode()
    def run(feed):
        values = {name: torch.from_numpy(array).to(device) for name, array in feed.items()}
        for layer, weights in layers:
            inputs = map(values.get, layer.inputs)
            values[layer.output] = _LAYERS[layer.kind](*inputs, *weights, **layer.settings)
        return [values[network.layers[-1].output].cpu().numpy()]

    return run
