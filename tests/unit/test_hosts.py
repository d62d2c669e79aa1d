"""What is below the hosts knows nothing of IPython."""

import subprocess
import sys

PROGRAM = """
import sys
sys.modules["IPython"] = None
import jax.numpy as jnp
from convmagic.diagnosis import diagnose
from convmagic.probes.exceptions import find_failure
from convmagic.watching import gathering
from convmagic.watching.host import Host

kept = jnp.ones(2**20)
try:
    jnp.ones(2**42).block_until_ready()
except Exception as error:
    report = diagnose(gathering.at_failure(Host(globals()), find_failure(error), None, ""))
print(report.cause, report.evidence.holders[0].name)
"""


def test_a_plain_program_gathers_a_failures_evidence():
    ran = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert ran.stdout == "host-memory kept\n", ran.stderr
