"""Full queues, and requests that are malformed, oversized or abandoned."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from activepose.pipelines.server import limits, worker
from activepose.pipelines.server.client import ServerBusyError

FORM_HEADERS = {"Content-Type": "multipart/form-data; boundary=BOUNDARY"}
FILE_HEADER = b'--BOUNDARY\r\nContent-Disposition: form-data; name="image"; filename="a.png"\r\n\r\n'


def wait_until(predicate):
    deadline = time.monotonic() + 120
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def start_upload(connection, declared_bytes):
    connection.request("POST", "/estimate", FILE_HEADER, FORM_HEADERS | {"Content-Length": str(declared_bytes)})


@pytest.fixture
def paused_model(monkeypatch):
    """Block each estimate until `resume` is set, and record its form."""
    state = SimpleNamespace(resume=threading.Event(), forms=[])
    estimate_uploads = worker.estimate_uploads

    def wait_and_estimate(model, form):
        state.forms.append(form)
        state.resume.wait(120)
        return estimate_uploads(model, form)

    monkeypatch.setattr(worker, "estimate_uploads", wait_and_estimate)
    yield state
    state.resume.set()


def test_full_queue_answers_busy_and_completes_the_queued_requests(start_server, paused_model, input_files):
    server = start_server(queue_length=1)
    arguments = (input_files.images[0], input_files.camera)
    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(server.client.estimate_poses, *arguments) for _ in range(2)]
        wait_until(lambda: server.client.get_health()["pending_requests"] == 2)
        with pytest.raises(ServerBusyError, match=r"^busy: "):
            server.client.estimate_poses(*arguments)
        paused_model.resume.set()
    assert all(future.result()["groups"][0]["instances"] for future in futures)


def test_abandoned_request_in_the_queue_is_skipped(server, paused_model, valid_parts, encode_form):
    with server.open_connection() as running, server.open_connection() as queued:
        running.request("POST", "/estimate", *encode_form(valid_parts))
        wait_until(lambda: paused_model.forms)
        queued.request("POST", "/estimate", *encode_form(valid_parts))
        wait_until(lambda: server.worker.pending_count == 2)
        for connection in (running, queued):
            connection.sock.shutdown(socket.SHUT_WR)
            assert connection.sock.recv(1) == b""  # The server has noticed, and has closed its side.
    paused_model.resume.set()
    wait_until(lambda: server.worker.pending_count == 0)
    assert len(paused_model.forms) == 1


def test_stalled_uploads_do_not_fill_the_queue(server, input_files):
    with ExitStack() as stack:
        for _ in range(30):
            start_upload(stack.enter_context(server.open_connection()), limits.MAX_BODY_BYTES)
        assert server.client.estimate_poses(input_files.images[0], input_files.camera)["groups"][0]["instances"]


def test_stalled_upload_times_out(server, monkeypatch):
    monkeypatch.setattr(limits, "BODY_TIMEOUT_SECONDS", 0.05)
    with server.open_connection() as connection:
        start_upload(connection, 1000)
        assert connection.getresponse().status == 408


def test_connection_without_a_header_is_closed(server, monkeypatch):
    monkeypatch.setattr(limits, "HEADER_TIMEOUT_SECONDS", 0.05)
    with socket.create_connection(server.address, timeout=120) as connection:
        assert connection.recv(1) == b""


def test_declared_size_is_refused_before_the_upload(server):
    with server.open_connection() as connection:
        start_upload(connection, limits.MAX_BODY_BYTES + 1)
        response = connection.getresponse()
        assert (response.status, json.load(response)["field"]) == (413, "body")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_client_that_is_still_sending_receives_the_refusal(server, monkeypatch, is_chunked):
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 100_000)
    monkeypatch.setattr(limits, "DRAIN_TIMEOUT_SECONDS", 120)
    body = FILE_HEADER + bytes(20_000_000)
    headers = FORM_HEADERS | {"Connection": "close"}
    status, _, error = server.send_request("POST", "/estimate", iter([body]) if is_chunked else body, headers)
    assert (status, error["field"]) == (413, "body")


def test_buffered_bytes_are_limited_and_released(start_server, paused_model, valid_parts, encode_form, monkeypatch):
    server = start_server()
    body, headers = encode_form(valid_parts)
    monkeypatch.setattr(limits, "MAX_BUFFERED_BYTES", len(body))
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(server.send_request, "POST", "/estimate", body, headers)
        wait_until(lambda: paused_model.forms)
        status, response_headers, _ = server.send_request("POST", "/estimate", body, headers)
        paused_model.resume.set()
    assert (future.result()[0], status, response_headers["Retry-After"]) == (200, 503, "1")
    wait_until(lambda: server.send_request("POST", "/estimate", body, headers)[0] == 200)


@pytest.mark.parametrize(
    ("body", "headers", "expected"),
    [
        (b"not a form --BOUNDARY--", FORM_HEADERS, (400, "body")),
        (b"--BOUNDARY\r\nContent-Disposition: form-data\r\n\r\n\r\n--BOUNDARY--", FORM_HEADERS, (400, "body")),
        ((FILE_HEADER + b"\r\n") * 100 + b"--BOUNDARY--", FORM_HEADERS, (400, "body")),
        (FILE_HEADER, {"Content-Type": "multipart/form-data"}, (400, "body")),
        (b'{"image": "photo.png"}', {"Content-Type": "application/json"}, (422, "image")),
        (b"", {}, (422, "image")),
    ],
    ids=["no parts", "no name", "many parts", "no boundary", "json", "empty"],
)
def test_malformed_form_is_refused(server, body, headers, expected):
    status, _, error = server.send_request("POST", "/estimate", body, headers)
    assert (status, error["field"]) == expected


def test_form_without_its_final_boundary_is_refused(server, valid_parts, encode_form):
    body, headers = encode_form([*valid_parts, ("depth_scale", None, b"0.001")])
    status, _, error = server.send_request("POST", "/estimate", body[: body.rindex(b"01\r\n")], headers)
    assert (status, error["field"]) == (400, "body")


def test_invalid_http_leaves_the_server_running(server):
    with socket.create_connection(server.address, timeout=120) as connection:
        connection.sendall(b"\x16\x03\x01 not HTTP\r\n\r\n")
        assert connection.makefile("rb").readline().startswith(b"HTTP/1.1 400")
    assert server.client.get_health()["status"] == "ok"
