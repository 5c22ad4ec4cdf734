"""The paths in the checkout that several tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
VERSION_1 = ROOT / "tests" / "releases" / "0.1.0" / "version-1.safetensors"
