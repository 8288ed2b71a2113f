"""Container images made from static programs on this machine, with no registry and no builder."""

import hashlib
import io
import json
import platform
import tarfile
from collections.abc import Sequence
from pathlib import Path

APPLETS = ("sh", "sleep", "cat", "echo", "date", "httpd", "wget", "nc", "mkdir", "touch", "test")
# Exits at once on SIGTERM, which a bare `sleep` as process 1 would ignore.
IDLE = ["/bin/sh", "-c", "trap 'exit 0' TERM; sleep 2000000 & wait"]


def write_image(archive: Path, name: str, busybox: Path, programs: Sequence[Path] = ()) -> Path:
    """An archive as `docker save` writes it: busybox and `programs` in /bin, idle by default."""
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as files:
        for directory, mode in (("bin", 0o755), ("tmp", 0o1777)):
            _add(files, directory, type=tarfile.DIRTYPE, mode=mode)
        for program in (busybox, *programs):
            _add(files, f"bin/{program.name}", program.read_bytes(), mode=0o755)
        for applet in APPLETS:
            _add(files, f"bin/{applet}", type=tarfile.SYMTYPE, linkname=busybox.name)
    digest = hashlib.sha256(layer.getbuffer()).hexdigest()
    config = {
        "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
        "os": "linux",
        "config": {"Cmd": IDLE, "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{digest}"]},
    }
    manifest = [{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]
    with tarfile.open(archive, mode="w") as image:
        _add(image, "layer.tar", layer.getvalue())
        _add(image, "config.json", json.dumps(config).encode())
        _add(image, "manifest.json", json.dumps(manifest).encode())
    return archive


def _add(archive: tarfile.TarFile, name: str, content: bytes = b"", **fields: object) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    for field, value in fields.items():
        setattr(entry, field, value)
    archive.addfile(entry, io.BytesIO(content))
