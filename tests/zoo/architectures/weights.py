"""Random weights under which a fault shows in the outputs.

transformers starts with tiny weights, zero biases and unit statistics. A runtime could then drop
a bias or a whole layer and stay within the tolerance.
"""

import contextlib

import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

_LAYERS = (nn.Linear, nn.modules.conv._ConvNd, Conv1D)


@torch.no_grad()
def randomize(model, example):
    """Draws from PyTorch's global generator, and calls `model` once with `example`."""
    for parameter in model.parameters():
        parameter += 0.3 * torch.randn_like(parameter)
    for buffer in model.buffers():
        if buffer.is_floating_point() and not buffer.any():  # Such as a codebook.
            buffer.normal_(std=0.3)
    scaled = {module.weight.normal_() for module in model.modules() if type(module) is nn.Embedding}

    def scale_to_unit_output(layer, inputs, output):
        is_normed = parametrize.is_parametrized(layer)
        weight = layer.parametrizations.weight.original0 if is_normed else layer.weight
        if weight in scaled:  # Tied to an embedding, or called before.
            return output
        scaled.add(weight)
        weight /= output.square().mean().sqrt()
        return layer.forward(*inputs)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _LAYERS):
                hooks.enter_context(module.register_forward_hook(scale_to_unit_output))
            elif getattr(module, "running_var", None) is not None:
                hooks.enter_context(module.register_forward_pre_hook(_fit_statistics))
        model(*example)


def _fit_statistics(norm, inputs):
    """Near the data's own, as after training. With others, a deep model forgets its input."""
    variance, mean = torch.var_mean(inputs[0].transpose(0, 1).flatten(1), dim=1)
    # The floor keeps a deep model from amplifying rounding errors towards the tolerance.
    norm.running_var.uniform_(0.5, 2).mul_(variance + 0.5 * variance.mean())
    norm.running_mean.normal_(std=0.3).mul_(variance.sqrt()).add_(0.7 * mean)
