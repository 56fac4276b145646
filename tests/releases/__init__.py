"""Tests that what worked in each release still works. record.py writes a release's fixtures."""

from pathlib import Path

FOLDER = Path(__file__).parent
RELEASES = sorted(path.parent for path in FOLDER.glob("*/surface.json"))
