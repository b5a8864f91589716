"""What is known of torch_npu without importing torch, which a wrong torch_npu breaks."""

import re
from importlib import metadata, util


def installation_problem() -> str | None:
    if util.find_spec("torch_npu") is None:
        return (
            "torch_npu is not installed; on an Ascend machine, install the CANN toolkit and the "
            "torch_npu that matches your torch."
        )
    return version_mismatch()


def version_mismatch() -> str | None:
    try:
        versions = [metadata.version(package) for package in ("torch", "torch_npu")]
    except metadata.PackageNotFoundError:
        return None
    ours, theirs = (".".join(re.findall("[0-9]+", version)[:3]) for version in versions)
    if ours == theirs:
        return None
    return (
        f"torch_npu {versions[1]} does not match torch {versions[0]}; install torch=={theirs}, or "
        f"the torch_npu for {ours}."
    )
