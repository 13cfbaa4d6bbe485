import ipaddress
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import settings

from activepose.generator.run import generate
from activepose.io.cache import CACHE_DIRECTORY_VARIABLE
from activepose.rendering.blender.environment import DIRECTORY_VARIABLE, get_blender_directory, install_blender

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")

# Under `pytest -n`, one worker runs all of a group, so that its fixtures are built once. Any other file is a group too.
# The slowest groups are scheduled first, which balances the load at the end.
SLOW_GROUPS = (
    "training/test_dense_training.py",
    "training/",
    "generator/test_cluster.py",
    "released/test_models.py",
    "capture/test_ur.py",
    "generator/test_local_ray.py",
    "generator/test_pool.py",
    "generator/test_generate.py",
    "evaluation/",
    "estimation/test_dense.py",
    "planning/",
    "pipelines/server/",
)
# Marked here, so that tests/released/ stays unchanged.
SLOW_RELEASED_FILES = ("test_commands.py", "test_manual_examples.py", "test_models.py")


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # Workers and subprocesses inherit the variable, and share one cache.
        cache_directory = tempfile.TemporaryDirectory(prefix="activepose-cache-", ignore_cleanup_errors=True)
        config.add_cleanup(cache_directory.cleanup)
        os.environ[CACHE_DIRECTORY_VARIABLE] = cache_directory.name
    if getattr(config.option, "dist", None) == "load":
        config.option.dist, config.option.loadscopereorder = "loadgroup", False
        # The workers inherit these. Each uses one thread, because thread pools busy-wait on a loaded core.
        os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"), "1")
        os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # Niced workers starve and time out.
    if hasattr(config, "workerinput"):
        config.option.loadgroup = True


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.path.parent.name == "released" and item.path.name in SLOW_RELEASED_FILES:
            item.add_marker(pytest.mark.slow)
    if not hasattr(config, "workerinput"):
        return
    group_ranks = {}
    for item in items:
        path = item.path.relative_to(Path(__file__).parent).as_posix()
        group = next(filter(path.startswith, SLOW_GROUPS), path)
        item.add_marker(pytest.mark.xdist_group(group))
        group_ranks[item] = (*SLOW_GROUPS, group).index(group)
    items.sort(key=group_ranks.get)


@pytest.fixture(scope="session")
def external_data_directory():
    """Third-party CAD files and photographs, which are not part of the project."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("needs the external data in ../shared/data")
    return directory


@pytest.fixture(scope="session")
def small_dataset(tmp_path_factory):
    """Forty groups of `reference`, in three shards, with depth. Copy it before changing it."""
    directory = tmp_path_factory.mktemp("small") / "data"
    generate("reference", 160, directory, renderer="raster", size=(128, 96), depth=True, workers=0)
    return directory


@pytest.fixture(scope="session")
def blender_python():
    """Blender's interpreter. Tests that run Blender with no network request this, so that it is installed first."""
    return install_blender()


@pytest.fixture(scope="session")
def command():
    return [sys.executable, "-m", "activepose"]


@pytest.fixture(scope="session")
def cli(command):
    def run_command(*arguments, prefix=(), **options):
        command_line = [*prefix, *command, *map(str, arguments)]
        return subprocess.run(command_line, capture_output=True, text=True, timeout=300, **options)

    return run_command


@pytest.fixture(scope="session")
def loopback_only():
    """A command prefix that runs its arguments in a network namespace with only the loopback interface."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs network namespaces and iproute2")
    return prefix


@pytest.fixture
def run_isolated_cli(cli, loopback_only, tmp_path):
    """Run a command, assert that it uses only loopback and leaves HOME empty, and return the addresses it used."""
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    home, trace_path = tmp_path / "home", tmp_path / "calls"
    home.mkdir()
    strace_command = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=bind,connect,sendto,sendmsg,sendmmsg",
        "-o",
        trace_path,
    ]
    # Other variables are dropped: importing activepose has already disabled telemetry in this environment.
    environment = {name: os.environ[name] for name in ("PATH", "CONDA_PREFIX") if name in os.environ}
    environment[CACHE_DIRECTORY_VARIABLE] = os.environ[CACHE_DIRECTORY_VARIABLE]
    environment |= {"HOME": str(home), "MESA_SHADER_CACHE_DISABLE": "true", "MPLCONFIGDIR": str(tmp_path / "fonts")}
    environment[DIRECTORY_VARIABLE] = str(get_blender_directory())

    def run_command(*arguments):
        result = cli(*arguments, prefix=[*loopback_only, *strace_command], env=environment)
        assert result.returncode == 0, result.stderr
        addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace_path.read_text()))
        assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses)
        assert not list(home.iterdir())
        return addresses

    return run_command


@pytest.fixture
def launch_browser():
    """Return a context manager for a headless Chromium."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    browser_flags = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    browser_flags += ["--disable-component-update", "--disable-sync"]

    @contextmanager
    def launch_chromium():
        with (
            playwright.sync_playwright() as driver,
            driver.chromium.launch(executable_path=chromium, args=browser_flags) as browser,
        ):
            yield browser

    return launch_chromium


@pytest.fixture
def open_in_browser(launch_browser):
    """Open a page in Chromium, and assert that it makes no request, logs nothing and fits a 400-pixel viewport."""

    @contextmanager
    def open_page(path):
        requests, console_errors = [], []
        with launch_browser() as browser:
            page = browser.new_page(offline=True, viewport={"width": 1280, "height": 720})
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: console_errors.append(message.text))
            page.on("pageerror", console_errors.append)
            page.goto(path.as_uri())
            yield page
            page.set_viewport_size({"width": 400, "height": 720})
            assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert not console_errors

    return open_page
