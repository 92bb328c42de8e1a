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
class Machine:
    name: str
    os: System
    ram: int
    ram_available: int
    cores: int  # physical ones
    disk: Disk = Disk()
    in_container: bool = False  # a cgroup, not the hardware, sets `ram`
