"""Oh My Pi records usage as pi does, in folders of its own."""

from better_compact.hosts.omp.host import HOST
from better_compact.hosts.pi.usage import PiUsage

USAGE = PiUsage(HOST)
