"""What the command accepts, tokens and TLS."""

import http.client
import socket
import ssl
import subprocess
import sys

import pytest
import trustme
from tritonclient.utils import InferenceServerException

from ortcore.errors import InvalidArgument, NoSuchFile
from ortcore_serve.access import Guard
from ortcore_serve.errors import Forbidden
from ortcore_serve.models.catalog import Catalog
from ortcore_serve.options import ServerOptions
from tests.frontends.serve.helpers import ROW, infer, serving, store, times


def test_other_addresses_need_a_token_or_the_users_word():
    def guard(**options):
        return Guard(ServerOptions(models=[], host="0.0.0.0", **options), is_loopback=False)

    with pytest.raises(InvalidArgument, match=r"ORTCORE_TOKEN.*--no-auth"):
        guard()
    guard(token="secret").check({b"host": b"any.example", b"authorization": b"bearer secret"})
    open_to_all = guard(no_auth=True, allow_host=["Models.example"])
    for host in (b"192.0.2.1:8000", b"models.example"):
        open_to_all.check({b"host": host})
    with pytest.raises(Forbidden, match="--allow-host"):
        open_to_all.check({b"host": b"rebound.example"})


def test_a_repository_is_listed_newest_first_without_links_that_leave_it(tmp_path):
    repository = tmp_path / "repository"
    for version in (2, 10, "latest", "07"):
        store(repository, "a", version, b"")
    store(repository, ".hidden", 1, b"")
    store(tmp_path, "outside", 1, b"")
    (repository / "a/11").mkdir()
    (repository / "linked").symlink_to(tmp_path / "outside")
    (repository / "a/12").symlink_to(tmp_path / "outside/1")
    found = Catalog([str(repository)]).scan()
    assert {name: list(files) for name, files in found.items()} == {"a": ["10", "2"]}


def test_wrong_arguments_are_named(tmp_path):
    file = store(tmp_path, "model", 1, b"")
    for arguments, kind, words in [
        ([tmp_path / "absent.onnx"], NoSuchFile, "not a model file"),
        ([file, tmp_path], InvalidArgument, "Two models are named 'model'"),
        ([f"a/b={file}"], InvalidArgument, "cannot name a model"),
        ([file.parent], InvalidArgument, "not laid out as NAME/VERSION/model.onnx"),
    ]:
        with pytest.raises(kind, match=words):
            Catalog([str(argument) for argument in arguments])


def test_a_taken_port_or_a_broken_file_ends_the_command(tmp_path):
    command = [sys.executable, "-m", "ortcore", "serve", store(tmp_path, "m", 1, b"broken")]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for port, words in ((taken.getsockname()[1], "--grpc-port"), (0, "model.onnx")):
            ports = ["--http-port", "0", "--grpc-port", str(port)]
            result = subprocess.run([*command, *ports], capture_output=True, text=True, timeout=120)
            assert result.returncode == 1 and words in result.stderr.splitlines()[-1]


def test_a_token_tls_and_a_repository_with_broken_models(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(root := str(tmp_path / "root.pem"))
    issued.cert_chain_pems[0].write_to_path(cert := tmp_path / "cert.pem")
    issued.private_key_pem.write_to_path(key := tmp_path / "key.pem")
    for name, version, model in [
        *(("m", version, times(version)) for version in (1, 2, 3)),
        *((name, 4, b"broken") for name in ("m", "broken")),
    ]:
        store(tmp_path / "repository", name, version, model)
    flags = "--tls-cert", cert, "--tls-key", key, "--keep-versions", 2
    right, wrong = ({"authorization": f"Bearer {token}"} for token in ("secret", "secreT"))

    with serving(
        tmp_path, tmp_path / "repository", *flags, env={"ORTCORE_TOKEN": "secret"}
    ) as server:

        def status(path, headers):
            context = ssl.create_default_context(cafile=root)
            connection = http.client.HTTPSConnection(server.http, context=context)
            connection.request("GET", path, headers=headers)
            return connection.getresponse().status

        for path in ("/v2", "/metrics", "/v2/models/m", "/v2/models/m/ready"):
            assert [status(path, headers) for headers in ({}, wrong, right)] == [401, 401, 200]
        assert [status(f"/v2/health/{probe}", {}) for probe in ("live", "ready")] == [200, 400]
        with server.client("grpc", ssl=True, root_certificates=root) as client:
            for headers in (None, wrong):
                with pytest.raises(InferenceServerException, match="UNAUTHENTICATED"):
                    infer(client, "m", ROW, headers=headers)
            for version, first in (("", 3), ("2", 2)):
                result = infer(client, "m", ROW, model_version=version, headers=right)
                assert result.as_numpy("y")[0, 0] == first
            assert not client.is_model_ready("m", "1", headers=right)
            client.unload_model("broken", headers=right)
            assert client.is_server_ready()
            errors = []
            client.start_stream(lambda result, error: errors.append(str(error)))
            client.stop_stream()
            assert "UNAUTHENTICATED" in errors[0]
        assert "secre" not in server.log_file.read_text()
