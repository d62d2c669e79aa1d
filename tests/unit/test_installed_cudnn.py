"""Which cuDNN will load, from packages laid out as pip does."""

import sys

import pytest

from convmagic.probes import install, nvml


def add_plugin(site, cuda, version, cudnn):
    folder = site / f"jax_cuda{cuda}_plugin-{version}.dist-info"
    folder.mkdir(parents=True)
    (folder / "METADATA").write_text(
        f"Name: jax-cuda{cuda}-plugin\nVersion: {version}\nRequires-Dist: nvidia-cudnn-cu{cuda}>={cudnn}\n"
    )


def add_cudnn(folder, version):
    folder.mkdir(parents=True)
    (folder / f"libcudnn.so.{version}").touch()


@pytest.fixture(autouse=True)
def sites(tmp_path, monkeypatch):
    nvml.read_driver()  # it imports from the real path
    monkeypatch.setattr(sys, "path", [str(tmp_path / "user"), str(tmp_path / "site")])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "cuda"))


@pytest.mark.parametrize(
    ("plugin", "pip_site", "first"),
    [("0.6.1", "site", "9.8.0"), ("0.6.1", "user", "9.1.0"), ("0.6.2", "site", "9.8.0"), ("0.6.2", "user", "9.8.0")],
)
def test_an_old_plugin_finds_only_the_pip_copy_beside_it(tmp_path, plugin, pip_site, first):
    add_plugin(tmp_path / "site", 12, plugin, "9.8")
    add_cudnn(tmp_path / pip_site / "nvidia/cudnn/lib", "9.8.0")
    add_cudnn(tmp_path / "cuda", "9.1.0")
    assert install.read_install().cudnn_copies[0].version == first


def test_with_two_plugins_the_cudnn_that_jax_was_built_with_is_unknown(tmp_path):
    add_plugin(tmp_path / "site", 12, "0.7.2", "9.8")
    assert install.read_install().cudnn_built == "9.8"
    add_plugin(tmp_path / "user", 13, "0.7.2", "9.12")
    assert install.read_install().cudnn_built is None
