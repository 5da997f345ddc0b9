"""Sequence and tensor parallelism on real ranks."""

from tests.engines.support import launch


def test_the_loss_over_a_split_vocabulary_is_that_over_the_whole():
    launch("tests.engines.split_loss", ranks=3)
