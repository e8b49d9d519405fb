"""Install each trainer beside this checkout, and run its script. It takes a few GB."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PACKAGES = {
    "tunix": ["google-tunix==0.1.7", "jax==0.10.2"],  # Flax cannot import NNX with JAX 0.12.2.
    "kauldron": ["kauldron==1.4.4", "numpy<2.6"],  # Its TensorFlow fails to import with 2.6.
    "levanter": ["marin-levanter>=0.2.227.dev0,<0.2.228"],
}
CHECKOUT = Path(__file__).parents[2]
OFFLINE = {"JAX_PLATFORMS": "cpu", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PACKAGES, default=list(PACKAGES))
    parser.add_argument("--python", default="python3.12", help="3.12 or later")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the environments")
    arguments, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.only:
            folder = (arguments.keep or Path(scratch)) / name
            python = folder / "bin" / "python"
            if not python.exists():
                subprocess.run([arguments.python, "-m", "venv", folder], check=True)
                install = [python, "-m", "pip", "install", "-q", *PACKAGES[name], "-e", CHECKOUT]
                subprocess.run(install, check=True)
            command = [python, "-m", f"benchmarks.trainers.in_{name}"]
            if subprocess.run(command, cwd=CHECKOUT, env=os.environ | OFFLINE).returncode:
                failed.append(name)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
