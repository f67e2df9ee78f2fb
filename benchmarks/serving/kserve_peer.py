"""KServe serving ONNX Runtime on loopback: `kserve_peer.py HTTP_PORT GRPC_PORT NAME=FILE...`.

It runs in an environment of its own, with `kserve` and `onnxruntime`. Each model is served twice:
on the event loop, as a plain `predict` is, and on a pool of threads as NAME-threads.
"""

import asyncio
import sys

import grpc
import kserve
import onnxruntime
import uvicorn
from kserve.utils.numpy_codec import from_np_dtype


class OnLoop(kserve.Model):
    def __init__(self, name, session):
        super().__init__(name)
        self.session, self.ready = session, True
        self.names = [output.name for output in session.get_outputs()]

    def predict(self, request, headers=None):
        arrays = self.session.run(None, {each.name: each.as_numpy() for each in request.inputs})
        outputs, is_binary = [], bool(request.from_grpc or request.use_binary_outputs)
        for name, array in zip(self.names, arrays):
            outputs.append(kserve.InferOutput(name, list(array.shape), from_np_dtype(array.dtype)))
            outputs[-1].set_data_from_numpy(array, binary_data=is_binary)
        return kserve.InferResponse(
            request.id or "", self.name, outputs, use_binary_outputs=is_binary
        )


class OnThreads(OnLoop):
    async def predict(self, request, headers=None):
        return await asyncio.to_thread(super().predict, request)


def listen_on_loopback_only():
    """KServe has no setting for its address."""
    config, server = uvicorn.Config, grpc.aio._server.Server
    configure, add_port = config.__init__, server.add_insecure_port
    config.__init__ = lambda *a, **k: configure(*a, **{**k, "host": "127.0.0.1"})
    server.add_insecure_port = lambda self, at: add_port(self, at.replace("[::]", "127.0.0.1"))


def main(http_port, grpc_port, *models):
    listen_on_loopback_only()
    served = []
    for name, path in (model.split("=", 1) for model in models):
        session = onnxruntime.InferenceSession(path)
        served += [OnLoop(name, session), OnThreads(f"{name}-threads", session)]
    kserve.ModelServer(int(http_port), int(grpc_port)).start(served)


if __name__ == "__main__":
    main(*sys.argv[1:])
