import pytest

from trntensor.cli import main


@pytest.fixture
def command(capfd):
    """Run the command in this process, and return what it prints. It must succeed, and say nothing else."""

    def command(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert (status, err) == (0, "")
        return out

    return command


@pytest.fixture
def refusal(capfd):
    """Run the command, which must fail with one line on stderr and nothing on stdout; return that line."""

    def refusal(*arguments):
        status = main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert status in (1, 2) and out == "" and err.count("\n") == 1
        return err

    return refusal
