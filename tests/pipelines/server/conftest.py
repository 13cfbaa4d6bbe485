import http.client
import json
import lzma
import shutil
import socket
import threading
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from activepose.capture.calibration.intrinsics import write_camera
from activepose.capture.pose_files import write_poses
from activepose.dataset.reader import Dataset
from activepose.estimation.model import Model
from activepose.estimation.observation import read_observation
from activepose.pipelines.server.access import AccessPolicy
from activepose.pipelines.server.client import TOKEN_VARIABLE, PoseClient
from activepose.pipelines.server.run import create_http_server
from activepose.pipelines.server.worker import ModelWorker

RELEASE_DIRECTORY = Path(__file__).parents[2] / "released" / "fixtures" / "291ad9b"


class RunningServer:
    """A server on loopback, in a thread of the test process."""

    def __init__(self, worker, token):
        self.worker = worker
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = self._listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        self.client = PoseClient(self.url, token, timeout=300)
        self._server = create_http_server(worker, AccessPolicy.from_address("127.0.0.1", "127.0.0.1", token, ()))
        self._thread = threading.Thread(target=self._server.run, args=([self._listener],))
        self._thread.start()

    def close(self):
        self._server.should_exit = True
        self._thread.join()

    def open_connection(self):
        return closing(http.client.HTTPConnection(*self.address, timeout=300))

    def send_request(self, method, path, body=None, headers=None):
        """Return the status, the headers and the body, which is parsed if it is JSON."""
        with self.open_connection() as connection:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            content = response.read()
        is_json = content and response.getheader("Content-Type") == "application/json"
        return response.status, response.headers, json.loads(content) if is_json else content


@pytest.fixture(autouse=True)
def _remove_token_variable(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)


@pytest.fixture(scope="session")
def served_model(tmp_path_factory):
    """A small trained dense model, whose name is markup."""
    directory = shutil.copytree(
        RELEASE_DIRECTORY / "models" / "dense", tmp_path_factory.mktemp("served") / "<img src=x onerror=alert(1)>"
    )
    for path in list(directory.glob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
    with Model(directory) as model:
        yield model


@pytest.fixture(scope="session")
def input_files(tmp_path_factory):
    """Three views of the model's part, with their camera file and pose file."""
    directory = tmp_path_factory.mktemp("inputs")
    samples = next(Dataset(RELEASE_DIRECTORY / "datasets" / "test_split").iter_groups())
    observations = {f"{index}.png": read_observation(sample) for index, sample in enumerate(samples)}
    for name, observation in observations.items():
        Image.fromarray(observation.rgb).save(directory / name)
    write_camera(directory / "camera.yaml", samples[0].observed.camera)
    rows = [(name, observation.observed.world_from_camera) for name, observation in observations.items()]
    write_poses(directory / "poses.csv", rows[::-1])
    images = [directory / name for name in observations]
    hand_eye_path = RELEASE_DIRECTORY / "cell" / "hand_eye.yaml"
    return SimpleNamespace(
        images=images, camera=directory / "camera.yaml", poses=directory / "poses.csv", hand_eye=hand_eye_path
    )


@pytest.fixture
def start_server(served_model):
    with ExitStack() as stack:

        def start_configured_server(token=None, queue_length=8):
            worker = stack.enter_context(ModelWorker(served_model, queue_length))
            return stack.enter_context(closing(RunningServer(worker, token)))

        yield start_configured_server


@pytest.fixture(scope="module")
def server(served_model):
    with ModelWorker(served_model, 8) as worker, closing(RunningServer(worker, None)) as running_server:
        yield running_server


@pytest.fixture(scope="session")
def encode_form():
    """Return a function that encodes (name, filename or None, content) parts as a body and its headers."""

    def encode_parts(parts):
        body = b""
        for name, filename, content in parts:
            disposition = f'name="{name}"' + ("" if filename is None else f'; filename="{filename}"')
            body += f"--BOUNDARY\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode() + content + b"\r\n"
        return body + b"--BOUNDARY--\r\n", {"Content-Type": "multipart/form-data; boundary=BOUNDARY"}

    return encode_parts


@pytest.fixture(scope="session")
def valid_parts(input_files):
    return [
        ("image", "0.png", input_files.images[0].read_bytes()),
        ("camera", "camera.yaml", input_files.camera.read_bytes()),
    ]
