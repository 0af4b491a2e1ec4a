import numpy as np
import pytest

from passglm_workers import elementary


@pytest.mark.parametrize("name", ["exp", "log", "log1p"])
@pytest.mark.parametrize("odd", [1.0, 0.0, -1.0, 5e-324, 709.5, -740.0, np.inf, -np.inf, np.nan])
def test_they_agree_with_numpy_to_rounding(name, odd):
    x = np.random.default_rng(0).uniform(-700, 700, (3, 3_000))
    x = np.vstack([x, x / 700]) if name == "exp" else np.exp(np.vstack([x, x / 1e6]))
    x[0, 0] = odd
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(getattr(elementary, name)(x.T), getattr(np, name)(x.T), rtol=1e-15)
