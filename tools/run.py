"""Sets up a virtual environment in this clone and runs the demo or the tests. It needs only stock Python.

python tools/run.py demo
python tools/run.py test [pytest's arguments]
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
COMMANDS = {
    "demo": (".", ["lamina", "train"]),
    "test": (".[test]", ["pytest", "--numprocesses=auto", "--maxprocesses=4", "--quiet"]),
}


def is_supported(interpreter):
    """Whether `interpreter` starts, is Python 3.14 or later, and can install packages."""
    check = "import sys, ensurepip; sys.exit(sys.version_info < (3, 14))"
    return (
        bool(shutil.which(interpreter))
        and not subprocess.run([interpreter, "-c", check], capture_output=True).returncode
    )


def find_interpreter():
    """Prefers the version in .python-version, for which every optional library has a build."""
    preferred = "python" + (ROOT / ".python-version").read_text().strip()
    for interpreter in preferred, sys.executable:
        if is_supported(interpreter):
            return interpreter
    sys.exit(f"lamina needs Python 3.14 or later with the venv module, and this is {sys.version.split()[0]}.")


def run_or_exit(*command):
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(__doc__)
    requirement, command = COMMANDS[sys.argv[1]]
    if not is_supported(PYTHON) or not any(PYTHON.parent.glob("pip*")):  # An earlier attempt may have been interrupted.
        run_or_exit(find_interpreter(), "-m", "venv", "--clear", ENVIRONMENT)
    print(f"Installing lamina into {ENVIRONMENT} ...", file=sys.stderr, flush=True)
    run_or_exit(PYTHON, "-m", "pip", "install", "--quiet", "--editable", requirement)
    run_or_exit(PYTHON, "-m", *command, *sys.argv[2:])


if __name__ == "__main__":
    main()
