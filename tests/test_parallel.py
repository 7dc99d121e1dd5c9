import threading

import numpy as np
import pytest
import threadpoolctl
from hypothesis import given, settings
from hypothesis import strategies as st

from stillshape.parallel import in_parallel, pieces, working_threads
from stillshape.resources import using_threads


@settings(derandomize=True, database=None)
@given(st.integers(0, 5000), st.integers(1, 40), st.sampled_from([1, 16]))
def test_pieces_cover_the_range_once(length, units, multiple):
    cut = pieces(length, units * multiple, multiple)
    assert [index for piece in cut for index in range(length)[piece]] == list(range(length))
    assert all(0 < piece.stop - piece.start <= units * multiple and piece.start % multiple == 0 for piece in cut)


def test_work_is_shared_and_may_itself_ask_for_threads():
    meeting = threading.Barrier(3, timeout=30)

    def work(item):
        meeting.wait()
        return in_parallel(lambda each: item * each, range(3))

    with using_threads(3), working_threads():
        assert in_parallel(work, range(6)) == [[0, item, 2 * item] for item in range(6)]


def test_errors_and_numpys_error_state_cross_the_threads():
    with working_threads(), np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        in_parallel(lambda item: np.ones(1) / item, [1, 0, 2])


def test_conversions_that_overlap_give_numpy_its_threads_back():
    def counts():
        return {pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"}

    entered, may_end = threading.Event(), threading.Event()

    def convert():
        with working_threads():
            entered.set()
            may_end.wait(30)

    with threadpoolctl.threadpool_limits(2, "blas"):
        with working_threads():
            (other := threading.Thread(target=convert)).start()
            entered.wait(30)
            during = counts()
        may_end.set()
        other.join()
        assert (during, counts()) == ({1}, {2})
