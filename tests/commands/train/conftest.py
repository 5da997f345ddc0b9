import pytest

from tests.commands.train import support


@pytest.fixture(scope="session")
def tokenizer():
    return support.build_tokenizer()


@pytest.fixture(scope="session")
def model(tmp_path_factory, tokenizer):
    return support.save_model(tmp_path_factory.mktemp("model"), tokenizer)
