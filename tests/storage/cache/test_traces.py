import numpy as np
from harness.commits import FileSource, make_layer

from agentenv.storage.cache.traces import _with_gaps
from agentenv.storage.layers.copies import CHUNK, CachedLayer


async def test_a_prefetch_fills_only_the_gaps_that_save_a_request(tmp_path):
    source = FileSource(make_layer(tmp_path, 0, 32 * CHUNK))
    await CachedLayer.make_empty(tmp_path / "layer", source)
    copy, wanted = CachedLayer(tmp_path / "layer", source), np.array([3, 1, 3, 10, 12, 20])
    assert _with_gaps(copy, wanted) == [1, 2, 3, 10, 11, 12, 20]
    await copy.bring([1, 3])
    assert _with_gaps(copy, wanted) == [1, 3, 10, 11, 12, 20]
    await copy.bring([10, 12, 20])
    assert copy.absent(_with_gaps(copy, wanted)) == []
    assert _with_gaps(copy, wanted[:0]) == []
