"""Installs the extension in Oh My Pi."""

import os
from pathlib import Path

from better_compact.hosts.pi.host import PiFamilyHost, shim_of


class Omp(PiFamilyHost):
    name = program = "omp"
    title = "Oh My Pi"
    tested_version = "18.2.3"
    shim = shim_of("omp", Path(__file__).with_name("shim"))
    reads_project_settings = False

    @property
    def usual_agent_dir(self) -> Path:
        root = Path.home() / (os.environ.get("PI_CONFIG_DIR") or ".omp")
        profile = os.environ.get("OMP_PROFILE", os.environ.get("PI_PROFILE", "")).strip()
        return (root / "profiles" / profile if profile not in ("", "default") else root) / "agent"


HOST = Omp()
