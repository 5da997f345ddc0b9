import pytest

from liger_dist.commands.train.data.preview import show
from liger_dist.commands.train.data.store import Store
from tests.commands.train import support


@pytest.fixture(scope="session")
def tokenizer():
    return support.build_tokenizer()


@pytest.fixture(scope="session")
def model(tmp_path_factory, tokenizer):
    return support.save_model(tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture
def read(tmp_path, tokenizer):
    """Writes a file if given content, and returns its sequences as text. `read.summary` has the counts."""

    def read(name, content=None, using=tokenizer, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        read.summary = support.encode(str(tmp_path / name), using, tmp_path / ".store", **options)
        store = Store(tmp_path / ".store", pairs=False)
        return [show(store[index][0], using) for index in range(len(store))]

    return read
