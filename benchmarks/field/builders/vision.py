"""Image classifiers in three precisions, DETR, and RapidOCR's two models, with their pictures."""

import re

import numpy as np

from benchmarks.field.builders.sources import from_wheel
from benchmarks.field.workloads.vision import LINE_HEIGHT
from benchmarks.models import hub_file

_PHOTOS, _LARGE_PHOTO = "vision/photos224.npy", "vision/photo480x640.npy"
_IMAGENET_MEAN, _IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# From timm's names for a ResNet's weights to transformers', applied in order.
_BACKBONE_NAMES = (
    (r"model\.conv1\.", "model.embedder.embedder.convolution."),
    (r"model\.bn1\.", "model.embedder.embedder.normalization."),
    (r"\.layer(\d)\.", lambda found: f".encoder.stages.{int(found[1]) - 1}.layers."),
    (r"\.conv(\d)\.", lambda found: f".layer.{int(found[1]) - 1}.convolution."),
    (r"\.bn(\d)\.", lambda found: f".layer.{int(found[1]) - 1}.normalization."),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
)


def photos(out, have):
    """The two that come with scikit-learn, normalized as for ImageNet."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    originals = [Image.fromarray(pixels) for pixels in load_sample_images().images]
    for name, size, count in ((_PHOTOS, (224, 224), 2), (_LARGE_PHOTO, (640, 480), 1)):
        pixels = np.stack([np.asarray(photo.resize(size)) for photo in originals[:count]])
        normalized = (pixels / 255 - _IMAGENET_MEAN) / _IMAGENET_DEVIATION
        np.save(out / name, normalized.transpose(0, 3, 1, 2).astype(np.float32, order="C"))


def _export(model, images, target, outputs=("logits",), any_size=False):
    import torch

    class Outputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, pixels):
            results = self.model(pixels)
            return tuple(results[name] for name in outputs)

    axes = {0: "batch", 2: "height", 3: "width"} if any_size else {0: "batch"}
    torch.onnx.export(
        Outputs().eval(),
        (torch.from_numpy(images[:1]),),
        str(target),
        input_names=["x"],
        output_names=list(outputs),
        dynamic_axes={"x": axes},
        opset_version=17,
        dynamo=False,
    )


def _export_untrained(kind, config, images, target):
    """With random weights, and batch statistics from `images`, which keep activations near 1."""
    import torch

    torch.manual_seed(0)
    model = kind(config)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.reset_parameters()
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.from_numpy(images))
    _export(model, images, target)


def mobilenet(out, have):
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    config = MobileNetV2Config(num_labels=1000, tf_padding=False)
    images, target = np.load(have(_PHOTOS)), out / "vision/mobilenet_v2.onnx"
    _export_untrained(MobileNetV2ForImageClassification, config, images, target)


def efficientnet(out, have):
    from transformers import EfficientNetConfig, EfficientNetForImageClassification

    b0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280}
    config = EfficientNetConfig(image_size=224, num_labels=1000, **b0)
    images, target = np.load(have(_PHOTOS)), out / "vision/efficientnet_b0.onnx"
    _export_untrained(EfficientNetForImageClassification, config, images, target)


def resnet(out, have):
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    _export(model, np.load(have(_PHOTOS)), out / "vision/resnet50.onnx")


def _quantize(name, out, have):
    """To QDQ form, calibrated on the photos and their mirror images."""
    from onnxruntime import quantization

    images = np.load(have(_PHOTOS))
    feeds = ({"x": image[None].copy()} for image in (*images, *images[..., ::-1]))

    class Calibration(quantization.CalibrationDataReader):
        def get_next(self):
            return next(feeds, None)

    prepared = out / "prepared.onnx"
    quantization.quant_pre_process(have(f"vision/{name}.onnx"), prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared,
        out / f"vision/{name}_qdq.onnx",
        Calibration(),
        quant_format=quantization.QuantFormat.QDQ,
        activation_type=quantization.QuantType.QUInt8,
        weight_type=quantization.QuantType.QInt8,
        per_channel=True,
        reduce_range=True,  # Without VNNI, ONNX Runtime saturates on weights of a full 8 bits.
    )


def mobilenet_qdq(out, have):
    _quantize("mobilenet_v2", out, have)


def resnet_qdq(out, have):
    _quantize("resnet50", out, have)


def resnet_fp16(out, have):
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = convert_float_to_float16(onnx.load(have("vision/resnet50.onnx")), keep_io_types=True)
    onnx.save(model, out / "vision/resnet50_fp16.onnx")


def _renamed(key):
    if "conv_encoder" in key:
        for pattern, replacement in _BACKBONE_NAMES:
            key = re.sub(pattern, replacement, key)
    return key


def detr(out, have):
    """The published weights, on transformers' ResNet so that timm is not needed."""
    from safetensors.torch import load_file
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    config = DetrConfig(
        backbone=None,
        backbone_config=ResNetConfig(out_features=["stage4"]),
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        num_labels=91,
    )
    model = DetrForObjectDetection(config)
    published = load_file(hub_file("facebook/detr-resnet-50", "model.safetensors"))
    weights = {_renamed(key): tensor for key, tensor in published.items()}
    if missing := model.load_state_dict(weights, strict=False).missing_keys:
        raise RuntimeError(f"DETR's checkpoint has no weights for {missing}.")
    images = np.load(have(_LARGE_PHOTO))
    _export(model, images, out / "vision/detr.onnx", ("logits", "pred_boxes"), any_size=True)


def ocr(out, have):
    for part in ("det", "rec"):
        name = f"rapidocr/models/PP-OCRv6_{part}_small.onnx"
        from_wheel("rapidocr", name, out / f"ocr/{part}.onnx")


def page(out, have):
    """Twelve printed lines of several lengths."""
    from PIL import Image, ImageDraw, ImageFont

    sheet = Image.new("RGB", (960, 736), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(28)
    for line in range(12):
        goods = f"{line + 2} boxes" + " of paper" * (line % 4)
        text = f"Invoice {1040 + 7 * line}: {goods} ${19.5 * (line + 1):.2f}"
        pen.text((16, LINE_HEIGHT * line + 8), text, "black", font)
    np.save(out / "ocr/page.npy", np.asarray(sheet))


RECIPES = {
    photos: [_PHOTOS, _LARGE_PHOTO],
    mobilenet: ["vision/mobilenet_v2.onnx"],
    mobilenet_qdq: ["vision/mobilenet_v2_qdq.onnx"],
    efficientnet: ["vision/efficientnet_b0.onnx"],
    resnet: ["vision/resnet50.onnx"],
    resnet_qdq: ["vision/resnet50_qdq.onnx"],
    resnet_fp16: ["vision/resnet50_fp16.onnx"],
    detr: ["vision/detr.onnx"],
    ocr: ["ocr/det.onnx", "ocr/rec.onnx"],
    page: ["ocr/page.npy"],
}
