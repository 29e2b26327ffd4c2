"""Pack perdure for a Linux machine without a network that has Python 3.12, torch, transformers, lightning and peft.

python bundle/make.py dist/perdure-bundle.tar.xz
"""

import lzma
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TARGET = ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28"]
# At their oldest versions, so that whatever is packed works beside those.
ALREADY_THERE = ["torch==2.11.0", "transformers==5.17.0", "lightning>=2.6,<2.7", "peft"]
# It needs a server, and is a third of the size that the bundle may have.
LEFT_OUT = "wandb"
NEVER_USED = [
    *("bin", "share", "**/__pycache__", "**/*.pyi", "**/*.pyx", "**/*.pxd", "**/*.pxi", "**/*.a"),
    *(f"{package}/**/tests" for package in ("pandas", "pyarrow", "scipy", "sklearn")),
    *("pyarrow/include", "pyarrow/src", "pyarrow/*flight*", "lxml/includes"),
    # Arrow's clients of cloud storage, which it imports only if they are there.
    *(f"pyarrow/*_{cloud}*.so*" for cloud in ("azure", "gcs", "s3")),
    *("lxml/objectify*", "lxml/html/*diff*", "rapidfuzz/**/*_x86_64_v3*", "scipy/io/_fast_matrix_market/*.so"),
    # Pillow's fonts and AVIF.
    *("PIL/_avif*", "PIL/_imagingft*", *(f"pillow.libs/lib{name}*" for name in ("avif", "freetype", "harfbuzz"))),
    *("plotly/labextension", "plotly/package_data/widgetbundle.js", "plotly/package_data/datasets"),
    # Of bitsandbytes' builds, only those for the CPU and for torch 2.11's own CUDA.
    *("bitsandbytes/*_rocm*.so", "bitsandbytes/*_xpu*.so", "bitsandbytes/*_cuda1[12]*.so"),
    "bitsandbytes/*_cuda13[1-9].so",
]
MOST_BYTES = 60e6


def uv(*arguments: str | Path, given: str | None = None) -> str:
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def with_their_needs(requirements: list[str]) -> dict[str, str]:
    pinned = uv("pip", "compile", "-", "--no-header", "--no-annotate", *TARGET, given="\n".join(requirements))
    return dict(re.findall(r"^(\S+)==(\S+)", pinned, re.MULTILINE))


def install(site: Path) -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = [line for line in project["dependencies"] if not line.startswith(LEFT_OUT)]
    everything = with_their_needs([*ALREADY_THERE, *wanted, *project["optional-dependencies"]["quantize"]])
    there = with_their_needs(ALREADY_THERE)
    lacking = [f"{name}=={version}" for name, version in everything.items() if name not in there]
    uv("pip", "install", "--no-deps", "--link-mode", "copy", "--target", site, *TARGET, *lacking, ROOT)
    for path in [path for pattern in NEVER_USED for path in site.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def pack(folder: Path, archive: Path) -> None:
    """With xz's filter for machine code, and alike files next to each other."""
    filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 9}]
    files = sorted((path for path in folder.rglob("*") if path.is_file()), key=lambda path: (".so" in path.name, path))
    archive.parent.mkdir(parents=True, exist_ok=True)
    unfinished = archive.with_suffix(".part")
    with lzma.open(unfinished, "wb", filters=filters) as packed, tarfile.open(fileobj=packed, mode="w|") as tar:
        for file in files:
            tar.add(file, file.relative_to(folder.parent))
    unfinished.replace(archive)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        bundle = Path(scratch, "perdure-bundle")
        install(bundle / "site")
        shutil.copy(Path(__file__).with_name("perdure"), bundle)
        pack(bundle, out)
    print(f"{out}: {out.stat().st_size / 1e6:.1f} MB. On the node: tar -xf {out.name} && perdure-bundle/perdure check")
    if out.stat().st_size > MOST_BYTES:
        sys.exit(f"That is over {MOST_BYTES / 1e6:.0f} MB. Add to NEVER_USED what a new release has brought.")
