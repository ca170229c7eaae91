import threading

import pytest

from estimator_cls.support.batches import run_isolating_failures, two_at_a_time


def inverses(numbers):
    return [1 / number for number in numbers]


def is_division(error):
    return isinstance(error, ZeroDivisionError)


def test_a_sound_batch_runs_once():
    assert list(run_isolating_failures(inverses, [1, 2], is_division)) == [([1, 2], [1, 0.5])]


def test_each_bad_item_stands_alone_and_the_others_keep_their_order():
    outcomes = list(run_isolating_failures(inverses, [1, 0, 2, 4, 5, 10, 0], is_division))
    assert [part for part, _ in outcomes] == [[1], [0], [2], [4, 5], [10], [0]]
    assert [part for part, outcome in outcomes if is_division(outcome)] == [[0], [0]]
    assert outcomes[3][1] == [0.25, 0.2]


def test_an_error_that_no_item_caused_is_raised():
    with pytest.raises(TypeError):
        list(run_isolating_failures(inverses, [1, "2"], is_division))


def test_two_batches_run_at_once_and_their_results_keep_the_order():
    both = threading.Barrier(2, timeout=30)

    def run(number):
        both.wait()
        return -number

    assert list(two_at_a_time(run, range(4))) == [0, -1, -2, -3]
