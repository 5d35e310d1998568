from itertools import pairwise

from rl_server.stream.thinning import least_needed


def test_what_stays_spans_the_whole_run_and_is_densest_at_its_end():
    kept = []
    for version in range(5000):
        kept.append(version)
        if len(kept) > 16:
            kept.remove(least_needed(kept))
    gaps = [after - before for before, after in pairwise(kept)]
    assert (kept[0], kept[-1]) == (0, 4999)
    assert max(gaps) < 1000
    assert sum(gaps[-3:]) < sum(gaps[:3]) / 3


def test_a_version_that_is_worth_more_stays():
    assert least_needed([0, 10, 20, 30]) == 10
    assert least_needed([0, 10, 20, 30], lambda version: 5 if version == 10 else 1) == 20
