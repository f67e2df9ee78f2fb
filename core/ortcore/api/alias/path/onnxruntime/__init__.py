"""ortcore under ONNX Runtime's name. `ortcore.install_as_onnxruntime()` puts it on the path."""

import importlib
import importlib.util
import os
import sys

if importlib.util.find_spec("ortcore"):
    from ortcore.api.alias.modules import adopt

    adopt(sys.modules[__name__])
else:
    # PYTHONPATH reached a Python of another environment, which keeps its own ONNX Runtime.
    _folder = os.path.dirname(os.path.dirname(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != _folder]
    del sys.modules[__name__]
    importlib.import_module(__name__)
