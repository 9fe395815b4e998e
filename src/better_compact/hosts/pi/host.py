from pathlib import Path

from better_compact.hosts.pi_family.host import PiFamilyHost, shim_of


class Pi(PiFamilyHost):
    name = title = program = "pi"
    tested_version = "1.10.0"
    shim = shim_of("pi", Path(__file__).with_name("shim"))
    reads_project_settings = True

    @property
    def usual_agent_dir(self) -> Path:
        return Path.home() / ".pi" / "agent"


HOST = Pi()
