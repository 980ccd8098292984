import csv
import io

import pytest

from keras_ocrnn.cli.main import main


@pytest.fixture
def ocrnn(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, checks its exit status, and returns what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        found = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    run.table = lambda *arguments, **options: list(csv.DictReader(io.StringIO(run(*arguments, **options).out)))
    return run
