"""Two small example data sets. `README.md` in this directory gives their sources."""

from pathlib import Path

from eigenaxis._typing import SampleName, get_choices
from eigenaxis.errors import OptionError, format_literal


def sample(name: SampleName = "usarrests") -> Path:
    """Locate an example data set that is installed with eigenaxis.

    Parameters
    ----------
    name : {"usarrests", "iris"}
        Arrest rates in the 50 US states in 1973, or measurements of 150 iris flowers.

    Returns
    -------
    pathlib.Path
        The path of a CSV file, which every function that takes data accepts.

    Examples
    --------
    >>> import eigenaxis as ea
    >>> ea.sample("iris").name
    'iris.csv'
    """
    if name not in (names := get_choices(SampleName)):
        choices = " and ".join(map(format_literal, names))
        raise OptionError(f"There is no sample {name!r}. The samples are {choices}.")
    return Path(__file__).with_name(f"{name}.csv")
