"""Labels keep their numbers from batch to batch."""

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from passglm_workers.design.numbering import Numbering


@given(
    batches=st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=9), min_size=1, max_size=5),
    start=st.sampled_from([0, -20, 2**31 - 41, -(2**31), 2**63 - 41, -(2**63)]),
)
def test_integers_close_together_or_far_apart(batches, start):
    numbering, named = Numbering(), []

    def naming(labels):
        named.extend(labels.to_pylist())
        return [label - start for label in labels.to_pylist()]

    for batch in batches:
        array = pa.array([start + each for each in batch], pa.int32() if abs(start) <= 2**31 else pa.int64())
        assert numbering(array, naming).tolist() == batch
    assert sorted(named) == sorted({start + each for batch in batches for each in batch})
