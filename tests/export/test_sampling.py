"""An export of the kernels that call the C library: for a huge coordinate, and to clear a plane."""

from tests.export.test_results import assert_export_matches_python
from tests.support.net import Net, floats


def test_sampling_and_unpooling(tmp_path):
    net, window = Net(), {"kernel_shape": [2, 2], "strides": [2, 2]}
    feeds = {"x": floats(1, 5, 6, 7), "grid": floats(1, 4, 6, 2) ** 31}
    x, grid = (net.input(name, array.shape) for name, array in feeds.items())
    warped = net.GridSample(x, grid, padding_mode="reflection")
    proto = net.model(net.MaxUnpool(*net.MaxPool(warped, outputs=2, **window), **window))
    assert_export_matches_python(proto, tmp_path, feeds)
