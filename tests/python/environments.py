"""A Python environment for other releases of packages, which shares this one's PyTorch."""

import site
import subprocess
import sys


def python_in(folder):
    """Makes the environment, and returns its interpreter."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True, timeout=300)
    (packages,) = folder.glob("lib/*/site-packages")
    # With their own .pth files, one of which gives DeepSpeed the distutils that Python 3.12 lacks.
    lines = [f"import site; site.addsitedir({path!r})" for path in site.getsitepackages()]
    (packages / "with_torch.pth").write_text("\n".join(lines))
    return folder / "bin/python"
