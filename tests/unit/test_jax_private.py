"""JAX still has each private name that convmagic uses, and no other file names one."""

import importlib
from pathlib import Path

import jax
import pytest

import convmagic
from convmagic.probes import jax_private

pytestmark = pytest.mark.each_jax


@pytest.mark.parametrize("name", jax_private.NAMES)
def test_jax_has_it(name):
    missing = object()
    if jax.__version_info__ >= jax_private.NAMES[name][1]:
        importlib.import_module(jax_private.module_of(name))
    assert jax_private.find(name, missing) is not missing or jax.__version_info__ < jax_private.NAMES[name][1]


def test_one_file_names_them():
    files = Path(convmagic.__file__).parent.rglob("*.py")
    naming = {file.name for file in files if "jax._src" in file.read_text()}
    assert naming == {"jax_private.py", "messages.py"}  # the second quotes logs
