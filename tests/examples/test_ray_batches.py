import pytest

from tests.serving.models import ROOT, output_of


@pytest.mark.slow
def test_two_workers_give_the_bits_that_one_process_does(monkeypatch, tmp_path):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    script = "import runpy; runpy.run_path(sys.argv.pop(), run_name='__main__')"
    # Ray writes a token to the home folder.
    printed = output_of(script, ROOT / "examples/ray_batches.py", timeout=300, HOME=str(tmp_path))
    assert "1000 rows, the same as on this machine: True" in printed
