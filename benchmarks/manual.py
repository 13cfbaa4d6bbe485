"""Run the sh and python blocks of the README and docs/, each page in its own directory, with small budgets.

    python benchmarks/manual.py PART.step DIRECTORY [--minutes 5] [--pages README robot] [--skip PATTERN]

PART is used as the manual's bracket. Later pages copy files from earlier pages' directories.
A second run in the same DIRECTORY reuses the meshes and the models of `learn`. `adapt` fails on a model that accepts
no pose, which is usual after one minute of training.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).resolve().parents[1]
PAGES = {path.stem: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}

RUNNABLE_PATTERN = r"activepose |make (dataset|demo)\b"
# Lines that need a cluster, a robot or an installation, and the file that covers each.
COVERED_BY = {
    r"^make (test|install)\b": ".ci/run",
    r"^pip (install|wheel) ": "benchmarks/install.py",
    r"--install-completion": "tests/pipelines/test_cli.py",
    r"--robot ur ": "tests/capture/test_teach.py",
    r"^export RAY_|^ray start | ADDRESS=": "tests/generator/test_cluster.py",
    r" SLURM=1|^activepose submit ": "benchmarks/slurm_trial.py",
    r"^activepose serve |^curl | > token.txt": "tests/pipelines/server/test_access.py",  # A server does not exit.
    r" data/(recording|groups)\b": "tests/capture/rosbag/test_bag_import.py",  # The reader supplies the bag.
    r"^docker build |^kubectl apply ": "tests/pipelines/test_kuberay.py",  # which only parses the manifest
}
# Commands that produce what the rest of a page needs from such a line.
SUBSTITUTE_COMMANDS = {r"--robot ur ": "activepose teach cell.yaml --robot simulated --target charuco:7x5:35mm"}

_COPY_CELL_COMMAND = "cp -r ../your-own-part/{cell.yaml,cell-calibration-1} . && mkdir models data"
_COPY_CELL_COMMAND += " && cp -r ../your-own-part/models/bracket models && cp -r ../your-own-part/data/cell data"
_WRITE_PHOTOS_PROGRAM = """
import activepose, cv2, numpy
from activepose.capture.calibration.intrinsics import write_camera
from activepose.capture.pose_files import write_poses
views = dict(zip(["photo.png", "side.png"], activepose.Dataset("data/cell").group(0)))
for name, view in views.items():
    cv2.imwrite(name, view.colour[..., ::-1])
cv2.imwrite("depth.png", numpy.zeros(view.colour.shape[:2], "uint16"))
write_camera("camera.yaml", view.observed.camera)
write_poses("poses.csv", [(name, view.observed.world_from_camera) for name, view in views.items()])
"""
# Commands that create the files that a page assumes. These pages run last, in this order.
PREREQUISITES = {
    "evaluation": [_COPY_CELL_COMMAND],
    "estimating": [_COPY_CELL_COMMAND, shlex.join(["python", "-c", _WRITE_PHOTOS_PROGRAM])],
    "tracking": [_COPY_CELL_COMMAND, shlex.join(["python", "-c", _WRITE_PHOTOS_PROGRAM])],
    "active-perception": [_COPY_CELL_COMMAND],
    "calibration": [
        "activepose init bracket.stl --units mm --scene camera -o cell.yaml",
        "activepose teach cell.yaml --robot simulated --target chessboard:9x6:25mm --only calibration",
        "mv cell-calibration-1 pictures && cp pictures/{*.png,poses.csv} .",
    ],
    "training": [
        _COPY_CELL_COMMAND,
        "activepose generate reference -n 32 --renderer raster --workers 0 -o data/many",
        "activepose generate reference -n 16 --renderer raster --workers 0 --seed 1 -o data/few",
    ],
    "python-api": ["mkdir models && cp -r ../learned/training models/reference"],
    "formats": ["activepose generate reference -n 4 --renderer raster --workers 0 -o data/reference"],
}
_GRIPPER_YAML = "  gripper: {cylinders: [{diameter: 0.007, z: [-0.12, 0]}]}"  # The reader types this in.
BUDGET_REDUCTIONS = {
    r"^activepose add-grasps (\S+)": rf"sed -i '/^cell:/a\\{_GRIPPER_YAML}' \1 && \g<0>",
    r" -n \d+": " -n 6",
    r"--container tote\.step": "--container builtin:tote",
    r"^(activepose learn .*?)( --minutes \d+|(?= -o))": r"\1 --minutes $MINUTES",
    r"^activepose adapt .*": r"\g<0> --steps 2",
    r"max_time=\S+": "max_time=00:00:00:03",
    r"--config paper .*": r"\g<0> --trainer.max_steps=1 --trainer.limit_val_batches=0 --data.batch_size=2",
    r"^make dataset N=\d+": 'make -C "$ROOT" dataset N=4 OUT="$PWD/data/reference"',
    r"^make demo": 'make -C "$ROOT" demo MINUTES=$MINUTES TEST_IMAGES=6 RUN="$PWD/demo"',
}
REJECTING_COMMAND_PATTERN = r"^activepose (capture|perceive) "  # May exit with status 3 on a briefly trained model.


class Block(NamedTuple):
    language: str
    text: str

    @property
    def lines(self):
        """The lines of a shell block, without comments."""
        return [line for source_line in self.text.splitlines() if (line := re.sub(r"(^|\s+)#.*", "", source_line))]


def read_code_blocks(page):
    tokens = MarkdownIt().parse(PAGES[page].read_text(encoding="utf-8"))
    return [Block(token.info, token.content) for token in tokens if token.type in ("fence", "code_block")]


def find_by_pattern(table, line):
    return next((value for pattern, value in table.items() if re.search(pattern, line)), None)


def write_inputs(part, directory):
    """Write the input files that the manual assumes the user has."""
    import trimesh
    from PIL import Image

    from activepose.capture.calibration.intrinsics import write_camera
    from activepose.geometry.cameras import Camera
    from activepose.io.meshes.reader import read_mesh

    directory.mkdir(parents=True)
    shutil.copy(part, directory / "bracket.step")
    mesh = read_mesh(part, None)
    trimesh.Trimesh(1000 * mesh.vertices, mesh.faces).export(directory / "bracket.stl")
    write_camera(directory / "camera.yaml", Camera(640, 480, 610, 612, 322, 238, (-0.1, 0.02, 0, 0, 0)))
    Image.open(ROOT / "docs/bin.jpg").resize((640, 480)).save(directory / "photo.png")


def iter_commands(page):
    """Yield (label, shell command) pairs. The command is None for a line that is covered elsewhere."""
    yield from ((f"(prerequisite) {line}", line) for line in PREREQUISITES.get(page, ()))
    for block in read_code_blocks(page):
        for line in block.lines if block.language == "sh" else ():
            if covering_file := find_by_pattern(COVERED_BY, line):
                yield f"{line}  [see {covering_file}]", None
                line = find_by_pattern(SUBSTITUTE_COMMANDS, line)
            if line:
                for pattern, replacement in BUDGET_REDUCTIONS.items():
                    line = re.sub(pattern, replacement, line)
                yield line, line
    # A page's Python blocks are one program, since a later one may use an earlier one's names.
    if programs := [block.text for block in read_code_blocks(page) if block.language == "python"]:
        yield f"{len(programs)} Python blocks", shlex.join(["python", "-c", "\n".join(programs)])
    for script in re.findall(r"\]\(\.\./(examples/\w+\.py)\)", PAGES[page].read_text(encoding="utf-8")):
        yield script, f'python "$ROOT/{script}"'


def run_page(page, output_directory, minutes, skip):
    """Run one page, and return the number of failed commands."""
    directory = output_directory / page
    cached_model = output_directory / "learned" / page
    failure_count = 0
    shutil.rmtree(directory, ignore_errors=True)
    shutil.copytree(output_directory / "inputs", directory)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "ROOT": str(ROOT), "MINUTES": f"{minutes:g}"}
    for label, line in iter_commands(page):
        start = time.monotonic()
        model = re.match(r"activepose learn .*-o (\S+)", line or "")
        if line is None or (skip and re.search(skip, f"{page}: {label}")):
            outcome = "not run"
        elif model and cached_model.exists():
            shutil.copytree(cached_model, directory / model[1])
            outcome = "cached"
        else:
            result = subprocess.run(
                ["bash", "-c", line], cwd=directory, env=environment, input="", capture_output=True, text=True
            )
            outcome = {0: "ok", 3: "rejected" if re.match(REJECTING_COMMAND_PATTERN, line) else None}.get(
                result.returncode
            ) or "FAILED"
            if outcome == "FAILED":
                failure_count += 1
                print(result.stderr[-2000:], file=sys.stderr)
            elif model:
                shutil.copytree(directory / model[1], cached_model)
        print(f"{outcome:8}{time.monotonic() - start:5.0f} s  {page}: {label}", flush=True)
    return failure_count


if __name__ == "__main__":
    page_order = [*(page for page in PAGES if page not in PREREQUISITES and any(iter_commands(page))), *PREREQUISITES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", type=Path)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--minutes", type=float, default=5)
    parser.add_argument("--pages", nargs="+", choices=page_order, default=page_order)
    parser.add_argument("--skip", help="Skip commands whose 'PAGE: LINE' matches this pattern.")
    arguments = parser.parse_args()
    if not (inputs := arguments.directory / "inputs").exists():
        write_inputs(arguments.part, inputs)
    failure_count = sum(
        run_page(page, arguments.directory.resolve(), arguments.minutes, arguments.skip) for page in arguments.pages
    )
    sys.exit(f"{failure_count} failed." if failure_count else 0)
