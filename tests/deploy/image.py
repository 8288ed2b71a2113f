"""Builds the Dockerfile with buildah, on a base made from this machine's Python and busybox."""

import hashlib
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from handler.lab.processes import run
from handler.lab.programs import cache_directory
from tests.deploy.chart import ROOT

NAME = "localhost/spot-handler:test"
BUILD_BACKEND = ["hatchling", "packaging", "pathspec", "pluggy", "tomlkit", "trove-classifiers"]


class Buildah:
    """Keeps its images in one directory, and needs no overlay file system and no runtime."""

    def __init__(self, directory):
        self.directory = directory

    async def __call__(self, *arguments):
        return await run(
            *("buildah", "--storage-driver", "vfs"),
            *("--root", self.directory / "root", "--runroot", self.directory / "run"),
            *arguments,
            env={"BUILDAH_ISOLATION": "chroot", "TMPDIR": str(self.directory)},
            timeout=280,
        )


def copy(path, root):
    target = root / path.relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, target)


async def lay_out_base(root):
    python = Path(sys.executable).resolve()
    library = Path(sysconfig.get_path("stdlib"))
    unused = shutil.ignore_patterns(
        "site-packages", "test", "idlelib", "tkinter", "_tkinter*", "config-3*", "*.opt-?.pyc"
    )
    shutil.copytree(library, root / library.relative_to("/"), ignore=unused)
    if wheels := sysconfig.get_config_var("WHEEL_PKG_DIR"):  # where Debian keeps ensurepip's
        shutil.copytree(wheels, root / wheels.lstrip("/"))
    copy(python, root)

    linked = await run("ldd", python, *library.glob("lib-dynload/*.so"))
    shared = {Path(path) for path in re.findall(r"(/\S+) \(0x", linked)}
    [libc] = [path for path in shared if path.name == "libc.so.6"]
    # What a manylinux wheel may take for granted.
    for name in ("libgcc_s.so.1", "libstdc++.so.6", "libpthread.so.0", "librt.so.1", "libdl.so.2"):
        shared.add(libc.with_name(name))
    for path in shared:
        copy(path, root)

    for directory in ("bin", "tmp"):
        (root / directory).mkdir(exist_ok=True)
    busybox = shutil.copy(shutil.which("busybox"), root / "bin")
    for applet in ("sh", "sed", "uname"):
        (root / "bin" / applet).symlink_to(Path(busybox).name)
    (root / "bin/python3").symlink_to(python)


async def locked_wheels(scratch):
    """Fetched outside the build, where pip has this machine's settings, and kept between runs."""
    entries = re.split(r"\n(?=\w)", (ROOT / "requirements/dev.txt").read_text())
    backend = [each for each in entries if each.partition("==")[0] in BUILD_BACKEND]
    lock = "\n".join([(ROOT / "requirements/runtime.txt").read_text(), *backend])
    key = hashlib.sha256(f"{sys.version}{lock}".encode()).hexdigest()[:12]
    wheels = cache_directory() / f"wheels-{key}"
    if not (wheels / ".complete").exists():
        (scratch / "lock.txt").write_text(lock)
        await run(
            *(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary", ":all:"),
            *("--requirement", scratch / "lock.txt", "--dest", wheels),
            env=os.environ,
        )
        (wheels / ".complete").touch()
    return wheels


async def build(buildah):
    base = buildah.directory / "base"
    await lay_out_base(base)
    (base / "etc").mkdir(exist_ok=True)
    (base / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    wheels = await locked_wheels(buildah.directory)

    container = (await buildah("from", "scratch")).strip()
    await buildah("copy", container, base, "/")
    await buildah("config", "--env", "PATH=/bin", container)
    await buildah("commit", "--rm", container, "localhost/base")
    await buildah(
        *("build", "--pull-never", "--build-arg", "BASE_IMAGE=localhost/base"),
        *("--volume", f"{wheels}:/wheels:ro", "--tag", NAME, ROOT),
    )
