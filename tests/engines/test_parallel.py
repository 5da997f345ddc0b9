"""Sequence and tensor parallelism on real ranks."""

from tests.engines.support import launch


def test_the_loss_over_a_split_vocabulary_is_that_over_the_whole():
    launch("tests.engines.split_loss", ranks=3)


def test_two_ranks_that_split_the_sequence_or_the_weights_update_as_one_process_does():
    launch("tests.engines.parallel", "Zero3", "Fsdp2", "TpPlan", "Context", "AutoTp", "Ulysses")


def test_four_ranks_that_also_split_the_data_update_as_one_process_does():
    launch("tests.engines.parallel", "TpPlan", "Context", "AutoTp", "Ulysses", ranks=4)
