"""A goodness-of-fit test for samplers."""

import numpy as np


def assert_drawn_in_proportion(draws, masses):
    """Pearson's test at 4.5 standard deviations, on both sides: too even is not random either."""
    masses = np.asarray(masses, np.float64)
    counts = np.bincount(np.asarray(draws), minlength=len(masses))
    assert len(counts) == len(masses), "something was drawn that is not there"
    assert not counts[masses == 0].any(), "something with no chance was drawn"
    counts, expected = counts[masses > 0], masses[masses > 0] / masses.sum() * counts.sum()
    assert expected.min() >= 5, "too few draws to judge"
    chi_squared, freedom = ((counts - expected) ** 2 / expected).sum(), len(counts) - 1
    variance = 2 / (9 * freedom)  # of the cube root, which is close to normal (Wilson and Hilferty)
    deviations = ((chi_squared / freedom) ** (1 / 3) - 1 + variance) / variance**0.5
    assert abs(deviations) < 4.5, f"the counts are {deviations:.1f} standard deviations off"
