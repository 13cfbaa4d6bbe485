"""Real Ray nodes, in a network namespace that has only loopback. They cannot see the scene's files or the output."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import psutil
import pytest
import trimesh

from activepose.generator.cluster.environment import create_ray_temporary_directory, prepare_private_ray_environment
from activepose.generator.run import generate
from activepose.scenes.loading import BUILTIN_SCENES

pytestmark = pytest.mark.slow

ADDRESS = "127.0.0.1:6379"
IMAGE_COUNT = 640
FAST_HEALTH_CHECK_ENVIRONMENT = {
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_failure_threshold": "3",
}


def read_shards(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.h5")}


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def list_process_tree(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def kill_process_tree(process):
    if process.poll() is None:
        for member in list_process_tree(process):
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Cluster:
    def __init__(self, namespace_process, home_directory, driver_directory):
        self.nsenter_command = [
            "nsenter",
            f"--target={namespace_process.pid}",
            "--user",
            "--net",
            "--preserve-credentials",
        ]
        self.environment = os.environ | prepare_private_ray_environment(home_directory) | FAST_HEALTH_CHECK_ENVIRONMENT
        self.home_directory = home_directory
        self.driver_directory = driver_directory
        self.processes = []

    def start_process(self, *arguments, **options):
        self.processes.append(
            subprocess.Popen([*self.nsenter_command, *map(str, arguments)], env=self.environment, **options)
        )
        return self.processes[-1]

    def start_node(self, cpus, gpus=0, role=(f"--address={ADDRESS}",)):
        log = self.home_directory / f"{len(self.processes)}.log"
        hide_driver_directory = [
            "unshare",
            "--mount",
            "sh",
            "-c",
            'mount -t tmpfs none "$0" && exec "$@"',
            self.driver_directory,
        ]
        ray = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block"]
        ray += [f"--temp-dir={self.home_directory}", *role]
        sizes = [f"--num-cpus={cpus}", f"--num-gpus={gpus}", "--object-store-memory=100000000"]
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        with log.open("w") as file:
            process = self.start_process(*hide_driver_directory, *ray, *sizes, *ports, stdout=file, stderr=file)
        wait_until(lambda: "runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def build_arguments(self, name, address=ADDRESS):
        scene = self.driver_directory / "cell.yaml"
        out = self.driver_directory / name
        return [
            "generate",
            scene,
            "-n",
            IMAGE_COUNT,
            "-o",
            out,
            "--renderer=raster",
            "--size=96x72",
            "--address",
            address,
        ]

    def start_suspended_driver(self, name):
        """Start a driver, and suspend it after its first new shard, so that the job cannot finish before the fault."""
        initial_shard_count = len(read_shards(self.driver_directory / name))
        driver = self.start_process(
            sys.executable, "-m", "activepose", *self.build_arguments(name), stderr=subprocess.PIPE, text=True
        )
        wait_until(
            lambda: len(read_shards(self.driver_directory / name)) > initial_shard_count or driver.poll() is not None
        )
        assert driver.poll() is None, driver.stderr.read()
        driver.send_signal(signal.SIGSTOP)
        return driver


@pytest.fixture(scope="module")
def driver_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("driver_directory")
    trimesh.creation.box((0.03, 0.04, 0.07)).export(directory / "block.glb")
    (directory / "images").mkdir()
    for index, image in enumerate(np.random.default_rng(0).integers(0, 256, (8, 128, 128, 3), dtype=np.uint8)):
        iio.imwrite(directory / "images" / f"{index}.png", image)
    text = BUILTIN_SCENES["reference"].read_text().replace("builtin:peg", "block.glb")
    (directory / "cell.yaml").write_text(f"{text}\ntextures: images\n")
    return directory


@pytest.fixture(scope="module")
def expected_shards(driver_directory):
    generate(
        driver_directory / "cell.yaml",
        IMAGE_COUNT,
        driver_directory / "plain",
        renderer="raster",
        size=(96, 72),
        workers=0,
    )
    return read_shards(driver_directory / "plain")


@pytest.fixture(scope="module")
def head(loopback_only, driver_directory):
    namespace_command = [*loopback_only, "sh", "-c", "echo up; read _"]
    with (
        create_ray_temporary_directory() as home_directory,
        subprocess.Popen(namespace_command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace_process,
    ):
        assert namespace_process.stdout.readline() == b"up\n"
        cluster = Cluster(namespace_process, home_directory, driver_directory)
        try:
            cluster.start_node(0, role=("--head", "--include-dashboard=false"))
            yield cluster
        finally:
            kill_process_tree(cluster.processes[0])


@pytest.fixture
def cluster(head):
    yield head
    for process in head.processes[1:]:
        kill_process_tree(process)


def test_shards_are_identical_after_nodes_die_and_join(cluster, driver_directory, expected_shards):
    node_a = cluster.start_node(1)
    node_b = cluster.start_node(1)
    driver = cluster.start_suspended_driver("nodes")
    kill_process_tree(node_a)
    cluster.start_node(1)
    kill_process_tree(node_b)  # Only the new node can finish the job.
    assert len(read_shards(driver_directory / "nodes")) < len(expected_shards) - 2
    driver.send_signal(signal.SIGCONT)
    stderr = driver.communicate(timeout=90)[1]
    assert driver.returncode == 0 and "Redone" in stderr, stderr
    assert read_shards(driver_directory / "nodes") == expected_shards


def test_shards_are_identical_after_driver_and_worker_are_killed(cluster, driver_directory, expected_shards):
    node = cluster.start_node(1)
    cluster.start_suspended_driver("killed").kill()
    driver = cluster.start_suspended_driver("killed")
    (worker,) = [
        process for process in list_process_tree(node) if "".join(process.cmdline()).startswith("ray::RenderWorker")
    ]
    worker.kill()
    driver.send_signal(signal.SIGCONT)
    stderr = driver.communicate(timeout=90)[1]
    assert driver.returncode == 0 and stderr.count("Redone") == 1, stderr
    assert read_shards(driver_directory / "killed") == expected_shards


def test_workers_use_free_cpus_and_gpus_and_skip_reserved_ones(cluster):
    cluster.start_node(5, gpus=2)
    probe = cluster.start_process(
        sys.executable, Path(__file__).with_name("device_probe.py"), ADDRESS, stdout=subprocess.PIPE
    )
    free_devices, remaining_devices = json.loads(probe.communicate(timeout=90)[0].splitlines()[-1])
    assert free_devices == ["", "0", "0", "1", "1"] and remaining_devices == [""]


@pytest.mark.parametrize(
    ("address", "token", "message"), [("127.0.0.1:9", {}, "refused"), (ADDRESS, {"RAY_AUTH_TOKEN": "0" * 64}, "token")]
)
def test_connection_failure_exits_with_status_2_and_one_message(cluster, cli, address, token, message):
    prefix = ["timeout", "30", *cluster.nsenter_command]  # Ray alone would retry for minutes.
    result = cli(*cluster.build_arguments("refused", address), prefix=prefix, env=cluster.environment | token)
    progress_prefixes = (f"0/{IMAGE_COUNT} images", f"Rendering {IMAGE_COUNT:,} images takes about")
    stderr = [line for line in result.stderr.splitlines() if not line.startswith(progress_prefixes)]
    assert result.returncode == 2 and len(stderr) == 1 and message in stderr[0], result.stderr
