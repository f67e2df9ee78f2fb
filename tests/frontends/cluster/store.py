"""A real S3 server, SeaweedFS, on loopback."""

import contextlib
import json
import socket
import subprocess

from pyarrow import fs

from tests.frontends.cluster.helpers import eventually

KEY, SECRET = "tester", "not-a-real-secret"
_SERVICES = ("master", "volume", "filer", "s3")


class Store:
    def __init__(self, port):
        self.endpoint = f"127.0.0.1:{port}"
        options = {"endpoint_override": self.endpoint, "region": "us-east-1", "scheme": "http"}
        self._query = "&".join(f"{key}={value}" for key, value in options.items())
        self.files = fs.S3FileSystem(
            access_key=KEY, secret_key=SECRET, allow_bucket_creation=True, **options
        )

    def uri(self, path):
        return f"s3://{KEY}:{SECRET}@{path}?{self._query}"

    def write(self, path, data):
        with self.files.open_output_stream(path, compression=None) as file:
            file.write(data)

    def contents(self, folder):
        """Of each file below the folder, by its path there."""
        entries = self.files.get_file_info(fs.FileSelector(folder, True, recursive=True))
        return {
            entry.path.removeprefix(f"{folder}/"): self.files.open_input_file(entry.path).read()
            for entry in entries
            if entry.is_file
        }

    def is_ready(self):
        with contextlib.suppress(OSError):
            self.files.create_dir("data")
            self.write("data/_ready", b"yes")
            return True


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def running_store(folder):
    """It has the bucket `data`."""
    credentials = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": KEY, "credentials": credentials, "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    flags = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags))))
    command = ["weed", "server", "-s3", "-s3.config=s3.json", "-dir=.", "-master.telemetry=false"]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.port.iceberg=0"]
    command += ["-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    command += ["-master.volumeSizeLimitMB=1024", "-volume.max=40", "-volume.minFreeSpace=0"]
    command += [f"-{flag}={port}" for flag, port in ports.items()]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            store = Store(ports["s3.port"])
            eventually(lambda: server.poll() is not None or store.is_ready())
            assert server.poll() is None, (folder / "log").read_text()[-2000:]
            yield store
        finally:
            server.kill()
