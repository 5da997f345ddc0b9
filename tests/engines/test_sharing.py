from tests.engines.support import launch


def test_ranks_that_share_prefixes_and_ranks_that_do_not_end_with_stocks_weights():
    launch("tests.engines.sharing")  # asserts that both ranks pass their checks
