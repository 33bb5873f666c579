import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_only_listed_skip_reasons_pass(tmp_path):
    shutil.copy(ROOT / "test" / "conftest.py", tmp_path)
    bodies = {
        "listed": "def test(): pytest.skip('no CUDA GPU')",
        "unlisted": "def test(): pytest.skip('no rclpy')",
        "module": "pytest.importorskip('missing_module')",
    }
    for name, body in bodies.items():
        (tmp_path / f"test_{name}.py").write_text(f"import pytest\n{body}\n")
    options = [f"--allowed-skips={ROOT}/.ci/allowed_skips.txt", "--continue-on-collection-errors"]
    command = [sys.executable, "-m", "pytest", *options]
    result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert result.returncode == 1
    assert "1 failed, 1 skipped, 1 error" in result.stdout
