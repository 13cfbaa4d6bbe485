"""Measure what `activepose serve` adds to a request, and check its answers and memory under load.

    python benchmarks/server.py [--model MODEL --camera FILE --images IMAGE...] [--requests 2000] [--queue-length 4]

The default is the small trained model of the tests, on six of its test images enlarged to 640x480. An answer is right
if it equals that of `estimate_images` on the same file, apart from `seconds`. The exit status is 1 if one is not.
"""

import argparse
import contextlib
import json
import lzma
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

import psutil
from PIL import Image

from activepose.capture.calibration.intrinsics import write_camera
from activepose.dataset.reader import Dataset
from activepose.estimation.group_inputs import build_observations
from activepose.estimation.model import Model
from activepose.estimation.observation import read_observation
from activepose.pipelines.estimate_images import estimate_images
from activepose.pipelines.server.client import PoseClient, ServerBusyError, ServerError

RELEASE_DIRECTORY = Path(__file__).resolve().parents[1] / "tests" / "released" / "fixtures" / "291ad9b"
IMAGE_SIZE = (640, 480)
CLIENT_COUNT = 8
ROUND_COUNT = 5
RETRY_DELAY_SECONDS = 0.05


def write_default_inputs(directory):
    """Return the model's directory, the camera file and the images."""
    model_directory = shutil.copytree(RELEASE_DIRECTORY / "models" / "dense", directory / "model")
    for path in list(model_directory.glob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
    samples = [
        sample for group in Dataset(RELEASE_DIRECTORY / "datasets" / "test_split").iter_groups() for sample in group
    ]
    image_paths = [directory / f"{index}.jpg" for index in range(len(samples))]
    for sample, path in zip(samples, image_paths, strict=True):
        Image.fromarray(read_observation(sample).rgb).resize(IMAGE_SIZE).save(path, quality=95)
    write_camera(directory / "camera.yaml", samples[0].observed.camera.resize_to(*IMAGE_SIZE))
    return model_directory, directory / "camera.yaml", image_paths


@contextlib.contextmanager
def start_server(model_directory, queue_length):
    """Yield the URL and the process."""
    options = ["--port", "0", "--queue-length", str(queue_length)]
    command = [sys.executable, "-m", "activepose", "serve", model_directory, *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ThreadPoolExecutor(1) as executor:
        try:
            first_line = process.stderr.readline()
            match = re.search(r"http://[\d.]+:\d+", first_line) or sys.exit(first_line)
            executor.submit(shutil.copyfileobj, process.stderr, sys.stderr)
            yield match[0], psutil.Process(process.pid)
        finally:
            process.terminate()


def remove_timing(document):
    return json.loads(json.dumps(document), object_hook=lambda mapping: mapping | {"seconds": None})


def get_http_cpu_seconds(process):
    """Return the CPU time of the server's main thread, which handles HTTP, and of this client."""
    return int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]) / 1e9 + time.process_time()


def measure_overhead(client, process, image_path, camera_path, directory, repeat_count):
    print("Milliseconds that a request takes beyond the estimate itself:")
    print(f"{'upload':8}{'kB':>7}{'median':>9}{'p95':>9}{'minimum':>9}{'HTTP CPU':>10}{'decoding CPU':>14}")
    for suffix in ("jpg", "bmp", "png"):
        path = directory / f"upload.{suffix}"
        with Image.open(image_path) as image:
            image.save(path, quality=95)
        client.estimate_poses(path, camera_path)
        overheads = []
        initial_cpu_seconds = get_http_cpu_seconds(process)
        for _ in range(repeat_count):
            start_time = time.perf_counter()
            result = client.estimate_poses(path, camera_path)
            overheads.append(1000 * (time.perf_counter() - start_time - result["groups"][0]["seconds"]))
        http_milliseconds = 1000 * (get_http_cpu_seconds(process) - initial_cpu_seconds) / repeat_count
        initial_cpu_seconds = time.process_time()
        for _ in range(repeat_count):
            build_observations(path, camera_path)
        decoding_milliseconds = 1000 * (time.process_time() - initial_cpu_seconds) / repeat_count
        print(
            f"{suffix:8}{path.stat().st_size / 1000:7.0f}{statistics.median(overheads):9.1f}"
            f"{statistics.quantiles(overheads, n=20, method='inclusive')[-1]:9.1f}{min(overheads):9.1f}"
            f"{http_milliseconds:10.1f}{decoding_milliseconds:14.1f}"
        )


def send_faulty_requests(url, image_path, camera_path):
    """Send one malformed, one oversized and one abandoned request, and return the statuses of the first two."""
    statuses = []
    try:
        PoseClient(url).estimate_poses(image_path.read_bytes()[:1000], camera_path)
    except ServerError as error:
        statuses.append(error.status)
    address = urlsplit(url)
    header = "POST /estimate HTTP/1.1\r\nHost: localhost\r\nContent-Type: multipart/form-data; boundary=B\r\n"
    part = '--B\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{header}Content-Length: {10**10}\r\n\r\n".encode())
        statuses.append(int(connection.recv(100).split()[1]))
    with socket.create_connection((address.hostname, address.port)) as connection:
        connection.sendall(f"{header}Content-Length: {10**7}\r\n\r\n{part}".encode() + bytes(5 * 10**6))
    return statuses


def measure_load(url, process, camera_path, expected_by_path, request_count):
    """Return the number of requests with each outcome."""
    client = PoseClient(url, timeout=300)
    image_paths = list(expected_by_path)

    def send_request(index):
        path = image_paths[index % len(image_paths)]
        try:
            result = client.estimate_poses(path, camera_path)
        except ServerBusyError:
            time.sleep(RETRY_DELAY_SECONDS)
            return "busy"
        return "right" if remove_timing(result) == expected_by_path[path] else "wrong"

    print(f"{CLIENT_COUNT} clients, with faulty requests before each row:")
    print(f"{'requests':>8}{'right':>7}{'busy':>7}{'wrong':>7}{'RSS, MB':>9}{'open files':>12}  faulty")
    outcomes = Counter()
    with ThreadPoolExecutor(CLIENT_COUNT) as executor:
        for _ in range(ROUND_COUNT):
            statuses = send_faulty_requests(url, image_paths[0], camera_path)
            outcomes.update(executor.map(send_request, range(request_count // ROUND_COUNT)))
            print(
                f"{outcomes.total():8}{outcomes['right']:7}{outcomes['busy']:7}{outcomes['wrong']:7}"
                f"{process.memory_info().rss / 1e6:9.1f}{process.num_fds():12}  {statuses}",
                flush=True,
            )
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path)
    parser.add_argument("--camera", type=Path)
    parser.add_argument("--images", type=Path, nargs="+")
    parser.add_argument("--repeats", type=int, default=40, help="requests for each format's overhead, or 0")
    parser.add_argument("--requests", type=int, default=2000, help="requests under load, or 0")
    parser.add_argument("--queue-length", type=int, default=4, help="from 7, no client is answered busy")
    arguments = parser.parse_args()
    inputs = (arguments.model, arguments.camera, arguments.images)
    if any(inputs) and not all(inputs):
        parser.error("give all of --model, --camera and --images, or none")

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        model_directory, camera_path, image_paths = inputs if all(inputs) else write_default_inputs(directory)
        with Model(model_directory) as model:
            expected_by_path = {
                path: remove_timing(estimate_images(model, [path], camera_path).to_json()) for path in image_paths
            }
        pose_count = sum(len(document["groups"][0]["instances"]) for document in expected_by_path.values())
        print(f"{len(image_paths)} images with {pose_count} poses.")
        with start_server(model_directory, arguments.queue_length) as (url, process):
            if arguments.repeats:
                measure_overhead(PoseClient(url), process, image_paths[0], camera_path, directory, arguments.repeats)
            if arguments.requests:
                outcomes = measure_load(url, process, camera_path, expected_by_path, arguments.requests)
                sys.exit(1 if outcomes["wrong"] else 0)


if __name__ == "__main__":
    main()
