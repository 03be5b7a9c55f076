"""Builds the CPU binary as a wheel and a tarball, with checksums. Run `make dist`."""

import hashlib
import io
import platform
import shutil
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NAME = "vllm_inferencer"

# Zig links against the symbols of glibc 2.28, whichever glibc this machine has.
OLD_GLIBC = ["--zig", "--compatibility", "manylinux_2_28"]


def build_wheel(folder: Path) -> Path:
    command = ["maturin", "build", "--release", "--locked", "--bindings", "bin"]
    command += ["--out", str(folder), *(OLD_GLIBC if sys.platform == "linux" else [])]
    subprocess.run(command, cwd=ROOT, check=True)
    [wheel] = folder.glob("*.whl")
    return wheel


def pack_tarball(wheel: Path) -> Path:
    """The tarball has the wheel's own binary, so a test of either file holds for both."""
    version = wheel.name.split("-")[1]
    system = platform.system().lower()
    tarball = wheel.with_name(f"{NAME}-{version}-{system}-{platform.machine()}.tar.gz")
    with zipfile.ZipFile(wheel) as archive:
        binary = archive.read(f"{NAME}-{version}.data/scripts/{NAME}")
    member = tarfile.TarInfo(NAME)
    member.size, member.mode, member.mtime = len(binary), 0o755, int(time.time())
    with tarfile.open(tarball, "w:gz") as archive:
        archive.addfile(member, io.BytesIO(binary))
    return tarball


def main(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    wheel = build_wheel(folder)
    files = [wheel, pack_tarball(wheel)]
    sums = [f"{hashlib.sha256(file.read_bytes()).hexdigest()}  {file.name}\n" for file in files]
    (folder / "SHA256SUMS").write_text("".join(sums))
    print(*files, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
