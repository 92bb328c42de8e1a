"""A machine as the planner sees it. Sizes are bytes, and bandwidths bytes per second."""

from dataclasses import dataclass
from typing import Literal

System = Literal["linux", "wsl2", "windows", "macos"]


@dataclass(frozen=True)
class Disk:
    """The disk that holds the model."""

    filesystem: str = ""
    bandwidth: float | None = None

    @property
    def remote(self) -> bool:
        """Whether reads cross a network, or the boundary between WSL2 and Windows."""
        return self.filesystem in ("9p", "drvfs", "nfs", "nfs4", "cifs", "smbfs", "fuse.sshfs")


@dataclass(frozen=True)
class Gpu:
    """A card, or anything else that the engine can put layers on, such as an RPC worker."""

    name: str
    vram: int
    vram_used: int = 0  # by the desktop and other programs
    device: str = "CUDA0"  # the engine's name for it
    bandwidth: float | None = None
    compute_capability: tuple[int, int] | None = None
    cuda_version: tuple[int, int] | None = None  # the newest that its driver runs
    integrated: bool | None = None  # its memory is the machine's RAM; None if nobody said
    link: float | None = None  # the rated bandwidth from RAM to it

    @property
    def backend(self) -> str:
        return self.device.rstrip("0123456789")

    @property
    def remote(self) -> bool:
        return self.backend == "RPC"


@dataclass(frozen=True)
class Machine:
    name: str
    os: System
    ram: int
    ram_available: int
    cores: int  # physical ones, without efficiency cores
    gpus: tuple[Gpu, ...] = ()  # those that the engine can use, in the order that layers go
    ram_bandwidth: float | None = None
    disk: Disk = Disk()
    in_container: bool = False  # a cgroup, not the hardware, sets `ram`
    all_cores: int | None = None  # with the efficiency cores; None for as many as `cores`
    offered: tuple[str, ...] = ()  # the names of all the GPUs, where flags chose among them

    @property
    def is_on_windows(self) -> bool:
        """Whether Windows's drivers manage its cards, as they do under WSL2 too."""
        return self.os in ("windows", "wsl2")
