"""Small classic data sets, as NumPy arrays."""

from collections.abc import Sequence
from importlib.resources import files

import numpy as np

__all__ = ["faithful", "galaxies", "iris", "iris_species", "law", "motorcycle"]


def _read_csv(
    name: str, columns: int | Sequence[int] | None = None, dtype: type = float
) -> np.ndarray:
    lines = files(__name__).joinpath(f"{name}.csv").read_text(encoding="utf-8").splitlines()
    return np.loadtxt(lines, dtype, delimiter=",", skiprows=1, usecols=columns)


def faithful() -> np.ndarray:
    """Old Faithful, (272, 2): each eruption's duration and the waiting time, in minutes.

    Azzalini and Bowman (1990) and Härdle (1991), as distributed with R's `datasets`.
    """
    return _read_csv("faithful")


def galaxies() -> np.ndarray:
    """Velocities of 82 galaxies in 1000 km/s, (82,).

    Postman, Huchra and Geller (1986) and Roeder (1990), as distributed with R's `MASS`,
    whose 78th value reads 26.690 for the original's 26.960.
    """
    return _read_csv("galaxies")


def law() -> tuple[np.ndarray, np.ndarray]:
    """The entering classes of 15 law schools: their mean LSAT score and mean grade point average.

    Efron and Tibshirani (1993), *An Introduction to the Bootstrap*, Table 3.1.
    """
    scores, grades = _read_csv("law").T
    return scores, grades


def motorcycle() -> tuple[np.ndarray, np.ndarray]:
    """A simulated crash, 133 rows: the time after impact in ms, and the head's acceleration in g.

    Silverman (1985), as distributed with R's `MASS`.
    """
    times, accelerations = _read_csv("motorcycle").T
    return times, accelerations


def iris() -> np.ndarray:
    """Sepal length and width, then petal length and width, of 150 irises in cm, (150, 4).

    Anderson (1935) and Fisher (1936), as distributed with R's `datasets`.
    """
    return _read_csv("iris", columns=range(4))


def iris_species() -> np.ndarray:
    """The species that Anderson recorded for each row of `iris`, (150,)."""
    return _read_csv("iris", columns=4, dtype=str)
