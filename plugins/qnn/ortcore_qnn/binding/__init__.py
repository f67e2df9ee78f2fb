"""A ctypes binding for Qualcomm's HTP back end. It knows nothing of ONNX.

The library trusts its caller: a short buffer or an empty dimension kills the process. Whatever
it does not check is checked here.
"""
