"""Set up everything in .venv, then open the demo or run the tests. Needs only Python 3.11+.

python3 start.py demo
python3 start.py test [pytest arguments]
"""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"  # the release that is tested; the package itself accepts a range
EXTRAS = {"demo": "pyside,formats", "test": "pyside,formats,test"}
QT_LIBRARIES = [
    "fonts-dejavu-core",
    "libdbus-1-3",
    "libegl1",
    "libfontconfig1",
    "libgl1",
    "libgl1-mesa-dri",
    "libglib2.0-0",
    "libglx-mesa0",
    "libx11-xcb1",
    "libxcb-cursor0",
    "libxcb-icccm4",
    "libxcb-image0",
    "libxcb-keysyms1",
    "libxcb-randr0",
    "libxcb-render-util0",
    "libxcb-shape0",
    "libxcb-xfixes0",
    "libxkbcommon-x11-0",
]


def run(*command: object) -> None:
    if status := subprocess.call([str(word) for word in command], cwd=ROOT):
        sys.exit(status)


def install_system_packages(names: list[str]) -> None:
    if not shutil.which("apt-get"):
        return  # other desktops have these already, and other package managers other names
    query = ["dpkg-query", "-W", "-f", "${db:Status-Status} ${Package} ${Provides}\n"]
    lines = subprocess.check_output(query, text=True).replace(",", " ").splitlines()
    present = {word for line in lines if line.startswith("installed") for word in line.split()}
    if missing := [name for name in names if name not in present]:
        print("Installing system packages:", *missing)
        apt = [
            *(["sudo"] if os.geteuid() else []),
            "env",
            "DEBIAN_FRONTEND=noninteractive",
            "apt-get",
        ]
        run(*apt, "update", "-qq")
        run(*apt, "install", "-qq", "-y", "--no-install-recommends", *missing)


def made_with_this_python() -> bool:
    asked = [str(PYTHON), "-c", "import sys; print(sys.version_info[:2])"]
    return subprocess.check_output(asked, text=True).strip() == str(sys.version_info[:2])


def install_package(extras: str) -> None:
    digest = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + extras.encode()).hexdigest()
    stamp = VENV / f"installed-{digest[:16]}"
    # Making it again with another Python would leave a mix of the two that cannot run.
    foreign = PYTHON.exists() and not made_with_this_python()
    if foreign:
        print("Using the .venv that another Python made. Delete it to start afresh with this one.")
    if not stamp.exists():
        if not foreign:
            run(sys.executable, "-m", "venv", VENV)
        print("Installing into .venv. On Linux, PyTorch with CUDA is a download of about 3 GB.")
        run(PYTHON, "-m", "pip", "install", TORCH)
        run(PYTHON, "-m", "pip", "install", "-e", f".[{extras}]")
        stamp.touch()


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in EXTRAS:
        sys.exit(__doc__)
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("napari-delad needs Python 3.11 or newer.")
    task, linux = sys.argv[1], sys.platform == "linux"
    headless = linux and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    if headless and task == "demo":
        sys.exit("The demo opens a window, and there is no display here.")
    if linux:
        venv = [] if importlib.util.find_spec("ensurepip") else ["python3-venv"]
        install_system_packages(QT_LIBRARIES + venv + ["xvfb", "xauth"] * headless)
    install_package(EXTRAS[task])
    if task == "demo":
        run(PYTHON, "-m", "napari_delad", "demo")
    else:
        screen = ["xvfb-run", "-a", "-s", "-screen 0 1366x768x24"] * headless
        # Two processes with half the cores each get through the many small images sooner than one.
        os.environ.setdefault("OMP_NUM_THREADS", str(max((os.cpu_count() or 1) // 2, 1)))
        run(*screen, PYTHON, "-m", "pytest", "-n", 2, "--dist", "loadgroup", *sys.argv[2:])


if __name__ == "__main__":
    main()
