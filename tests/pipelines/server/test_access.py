"""The checks of `Host`, `Origin` and the token, and the command's handling of addresses."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest
from starlette.datastructures import Headers

from activepose.errors import UserError
from activepose.pipelines.server.access import AccessPolicy
from activepose.pipelines.server.client import PoseClient, ServerError
from activepose.pipelines.server.responses import RequestError
from activepose.pipelines.server.run import serve

TOKEN = "token-for-these-tests"
CLIENT_PROGRAM = """
import sys
from pathlib import Path
from activepose_client import PoseClient
camera = {"width": 320, "height": 240, "K": [330, 0, 159.5, 0, 330, 119.5, 0, 0, 1]}
result = PoseClient(sys.argv[1], timeout=300).estimate_poses(bytearray(Path(sys.argv[2]).read_bytes()), camera)
print(result["groups"][0]["instances"][0]["part"])
"""


@pytest.mark.parametrize(
    ("headers", "expected_field"),
    [
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, None),
        ({"Host": "[::1]:8000"}, None),
        ({"Host": "other.example"}, "Host"),
        ({"Host": "other.example", "Origin": "http://other.example"}, "Host"),
        ({"Host": "127.0.0.1.other.example"}, "Host"),
        ({"Host": "other.example@localhost"}, "Host"),
        ({"Host": "192.0.2.1"}, "Host"),
        ({"Host": ""}, "Host"),
        ({"Origin": "http://other.example"}, "Origin"),
        ({"Origin": "null"}, "Origin"),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, "Origin"),
    ],
)
def test_only_own_host_and_origin_are_accepted(server, headers, expected_field):
    status, response_headers, content = server.send_request("GET", "/health", headers=headers)
    assert (status, content.get("field")) == (403 if expected_field else 200, expected_field)
    assert "Access-Control-Allow-Origin" not in response_headers


def test_token_guards_everything_but_the_static_files(start_server):
    server = start_server(token=TOKEN)
    for method, path in [("GET", "/health"), ("GET", "/latest"), ("GET", "/openapi.json"), ("POST", "/estimate")]:
        for authorization in ("", TOKEN, f"Bearer {TOKEN[:-1]}", "Bearer \xe9"):
            status, _, error = server.send_request(
                method, f"{path}?token={TOKEN}", None, {"Authorization": authorization}
            )
            assert (status, error["field"]) == (401, "Authorization")
    assert server.client.get_health()["parts"] == ["bracket"]
    assert server.send_request("GET", "/")[0] == 200


def test_policy_for_a_network_accepts_addresses_and_listed_names():
    policy = AccessPolicy.from_address("0.0.0.0", "0.0.0.0", TOKEN, ["Cell-PC.example"])
    for host in ("192.0.2.1:8000", "[2001:db8::1]", "cell-pc.example:8000"):
        policy.check_source(Headers({"Host": host}))
    with pytest.raises(RequestError, match="--allowed-host"):
        policy.check_source(Headers({"Host": "other.example"}))
    assert TOKEN not in repr(policy)


@pytest.mark.parametrize(
    ("address", "token", "allowed_hosts", "expected"),
    [
        ("0.0.0.0", None, [], "token is required"),
        ("::", None, [], "token is required"),
        ("192.0.2.1", None, [], "token is required"),
        ("0.0.0.0", "", [], "at least 16"),
        ("0.0.0.0", "secret", [], "at least 16"),
        ("127.0.0.1", None, ["cell-pc.example"], "require a token"),
        ("127.0.0.1", TOKEN, ["*"], "DNS names"),
        ("127.0.0.1", TOKEN, [""], "DNS names"),
    ],
)
def test_unsafe_configuration_is_refused(address, token, allowed_hosts, expected):
    with pytest.raises(UserError, match=expected):
        AccessPolicy.from_address(address, address, token, allowed_hosts)


def test_port_in_use_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(UserError, match="already in use"):
        serve("missing-model", port=listener.getsockname()[1])


@pytest.mark.slow
def test_command_refuses_all_addresses_without_a_token(cli, loopback_only):
    result = cli("serve", "missing-model", "--host", "0", prefix=loopback_only)  # "0" resolves to 0.0.0.0.
    assert result.returncode == 2
    assert re.match(r"--host: .*token is required", result.stderr)


@pytest.mark.slow
def test_command_reads_a_token_file_and_never_logs_the_token(command, served_model, input_files, tmp_path):
    token_path = tmp_path / "token.txt"
    token_path.write_text(f"\ufeff{TOKEN}\r\n", encoding="utf-8")
    arguments = [*command, "serve", served_model.directory, "--port", "0", "--token-file", token_path]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            url = next(match[0] for line in process.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
            result = PoseClient(url, TOKEN, timeout=300).estimate_poses(input_files.images[0], input_files.camera)
            with pytest.raises(ServerError, match="token is missing"):
                PoseClient(f"{url}/{TOKEN}").get_health()
        finally:
            process.terminate()
        output, _ = process.communicate(timeout=300)
    assert result["groups"][0]["instances"]
    assert process.returncode == 128 + signal.SIGTERM
    assert TOKEN not in output
    assert "Traceback" not in output


@pytest.mark.parametrize("interpreter", [sys.executable, "python3.8"], ids=["current", "3.8"])
def test_downloaded_client_needs_only_the_standard_library(start_server, input_files, tmp_path, interpreter):
    environment = os.environ | {"ACTIVEPOSE_TOKEN": TOKEN, "PYENV_VERSION": "3.8"}
    python = shutil.which(interpreter)
    if not python or subprocess.run([python, "-V"], env=environment, capture_output=True).returncode:
        pytest.skip("needs python3.8 on PATH")
    server = start_server(token=TOKEN)
    (tmp_path / "activepose_client.py").write_bytes(server.send_request("GET", "/client.py")[2])
    arguments = [python, "-E", "-S", "-c", CLIENT_PROGRAM, server.url, input_files.images[0]]
    result = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
    assert result.stdout == "bracket\n", result.stderr


def test_client_does_not_quote_an_invalid_token():
    with pytest.raises(ValueError, match=r"^token must be printable ASCII with no space\.$"):
        PoseClient(token=f"{TOKEN}\n{TOKEN}")
