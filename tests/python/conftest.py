import os

# Before any framework is imported. Nothing here may look for a cloud or a hub.
os.environ.update(
    TF_CPP_MIN_LOG_LEVEL="3",
    TF_ENABLE_ONEDNN_OPTS="0",
    NO_GCE_CHECK="true",
    AWS_EC2_METADATA_DISABLED="true",
    KERAS_BACKEND="tensorflow",
    JAX_PLATFORMS="cpu",
)

import signal

import pytest
from support import ROOT


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def with_default_signals():
    """A test that leaves its run open leaves that run's handlers."""
    yield
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)


@pytest.fixture(scope="session")
def shared():
    """Real files that other people published. They are not part of this repository."""
    folder = ROOT.parent / "shared"
    if not (folder / "corpus").is_dir():
        pytest.skip("there is no ../shared/corpus")
    return folder
