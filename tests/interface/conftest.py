import json
import sys

import pytest

from emery.cli.main import main
from tests.support.cli import write_files


@pytest.fixture(name="emery")
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in a folder with a model and feeds. Any other status is a SystemExit."""
    monkeypatch.chdir(tmp_path)
    write_files()

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["emery", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        if (ending.value.code or 0) != status:
            raise ending.value
        output, run.errors = capsys.readouterr()
        return json.loads(output) if "--json" in line else output

    return run
