import errno
import json
import logging
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import typer

from activepose.errors import UserError
from activepose.pipelines.cli import app, configure_logging, format_error, main

TYPER_PACKAGES = {
    "typer",
    "annotated_doc",
    "annotated_types",
    "pydantic",
    "pydantic_core",
    "shellingham",
    "typing_extensions",
    "typing_inspection",
}
PRINT_HELP_IMPORTS_SCRIPT = """
import contextlib, io, json, sys
initial_modules = set(sys.modules)
from activepose.pipelines.cli import app
for command in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        app([*command, "--help"], standalone_mode=False)
    assert "Usage:" in stdout.getvalue()
print(*(set(sys.modules) - initial_modules))
"""


def test_help_imports_no_third_party_package_except_typer_and_the_lazy_loader():
    commands = typer.main.get_command(app).commands
    command_lines = [[], *([name] for name in commands if name != "train")]  # Lightning generates the help of train.
    command_lines += [["calibrate", name] for name in commands["calibrate"].commands]
    arguments = [sys.executable, "-c", PRINT_HELP_IMPORTS_SCRIPT, json.dumps(command_lines)]
    process = subprocess.run(arguments, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    packages = {name.partition(".")[0] for name in process.stdout.split() if not name.startswith("_")}
    assert "typer" in packages
    assert packages - sys.stdlib_module_names <= {"activepose", "lazy_loader", *TYPER_PACKAGES}


def test_version_matches_the_installed_distribution(cli):
    assert cli("--version").stdout == f"activepose {version('activepose')}\n"


@pytest.mark.parametrize(
    ("command_line", "parameters", "expected"),
    [
        ("generate reference -n 0", ["images"], "--images: Invalid."),
        ("generate reference", ["workers", "address"], "--workers, --address: Invalid."),
        ("estimate model data", ["results_path"], "--bop-results: Invalid."),
        ("calibrate intrinsics images", ["out"], "--out: Invalid."),
        ("calibrate hand-eye poses.csv", ["mount"], "--mount: Invalid."),
        ("inspect generate", ["images"], "Invalid."),  # A path that is named like a command.
        ("generate reference", ["scene"], "Invalid."),  # A positional argument has no flag.
        ("generate reference", [], "Invalid."),
    ],
)
def test_format_error_prefixes_the_flags_of_the_named_parameters(command_line, parameters, expected):
    assert format_error(UserError("Invalid.", parameters=parameters), command_line.split()) == expected


@pytest.mark.parametrize(
    ("command_line", "flag"),
    [
        ("evaluate model_a model_b data -o out --tolerance 0", "--tolerance"),
        ("evaluate model_a model_b data -o out --tolerance nan", "--tolerance"),
        ("evaluate model_a model_b data -o out --tolerance tight", "--tolerance"),
        ("evaluate model data -o out --angle-tolerance 0deg", "--angle-tolerance"),
        ("estimate model data --bop-results .", "--bop-results"),
        ("init a.stl --scene gripper --upright -o cell.yaml", "--upright"),
        ("generate reference -n 4 --size large -o out", "--size"),
    ],
)
def test_invalid_option_exits_with_status_2_and_names_its_flag(command_line, flag, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # Keeps the test process's SIGTERM handler.
    monkeypatch.setattr(sys, "argv", ["activepose", *command_line.split()])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == 2
    assert capsys.readouterr().err.startswith(f"{flag}: ")


def test_log_records_from_info_upward_reach_stderr_once(capsys):
    configure_logging()
    configure_logging()
    logger = logging.getLogger("activepose.example")
    logger.debug("debug record")
    logger.info("info record")
    logger.warning("warning record")
    assert capsys.readouterr() == ("", "info record\nwarning record\n")


@pytest.mark.parametrize(
    ("partial_command", "expected_completions"),
    [("imp", "import-bop import-bag import-photos"), ("generate --sp", "--split"), ("init --scene t", "tabletop")],
)
def test_bash_completes_commands_options_and_choices(tmp_path, partial_command, expected_completions):
    script = f"""
        activepose --install-completion >&2 && . ~/.bashrc
        COMP_WORDS=(activepose {partial_command}) COMP_CWORD={len(partial_command.split())}
        $(complete -p activepose | grep -o '_activepose[a-z_]*') activepose
        echo "${{COMPREPLY[@]}}"
    """
    environment = {"HOME": str(tmp_path), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    process = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment, timeout=60)
    assert process.stdout.strip() == expected_completions, process.stderr


@pytest.fixture
def run_main(monkeypatch, capsys):
    """Run `main` in this process, and return its exit status and standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["activepose", *map(str, arguments)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("error", "expected_status"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 1),
        (OSError(errno.EDQUOT, "Disk quota exceeded", "data/file"), 1),
        (KeyboardInterrupt(), 130),
    ],
)
def test_full_disk_and_interrupt_have_their_exit_status(run_main, monkeypatch, error, expected_status):
    def raise_error():
        raise error

    monkeypatch.setattr("activepose.scenes.json_schema.scene_schema", raise_error)
    status, stderr = run_main("schema")
    assert status == expected_status
    assert ("the disk is full" in stderr) == (expected_status == 1)


@pytest.mark.slow
def test_standard_output_on_full_disk_exits_with_status_1(command, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with Path("/dev/full").open("w") as full_device:
        result = subprocess.run([*command, "--version"], stdout=full_device, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr == "activepose: the disk is full. Free some space, then run the same command again.\n"


@pytest.mark.parametrize("address", ["ray://127.0.0.1:1", "http://127.0.0.1:1", "auto"])
def test_ray_client_address_is_refused_before_any_work(run_main, monkeypatch, tmp_path, address):
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    monkeypatch.setitem(sys.modules, "ray", None)  # Nothing can connect.
    status, stderr = run_main("generate", "reference", "-n", 4, "-o", tmp_path / "data", "--address", address)
    assert status == 2
    assert stderr.startswith("--address: Ray Client")
    assert "ray start --address HOST:6379 --num-cpus 0" in stderr
    assert not (tmp_path / "data").exists()
