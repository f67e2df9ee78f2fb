"""The names of ONNX Runtime's module that ortcore does not have, and why."""

_REASONS = {
    "sparse inputs and outputs are used by one operator; feed dense arrays": (
        "SparseTensor",
        "OrtSparseFormat",
    ),
    "adapter files are a format of ONNX Runtime's own; feed the weights as inputs": (
        "AdapterFormat",
        "LoraAdapter",
    ),
    "model packages are a format of ONNX Runtime's own; open the .onnx file within": (
        "ModelPackage",
        "ModelPackageComponentContext",
        "ModelPackageContext",
        "ModelPackageOptions",
        "ModelPackageWriteMode",
    ),
    "EPContext data and weights are kept in the model or in files, not passed to callbacks": (
        "OrtEpContextData",
        "OrtEpContextDataBuffer",
        "OrtExternalInitializerInfo",
    ),
    "providers own their streams; pass yours in the provider's options": ("OrtSyncStream",),
}

LEFT_OUT = {name: reason for reason, names in _REASONS.items() for name in names}
