"""Each supported transformers, with an Accelerate of its time, and releases that are yet to come."""

from launch_safe.guards import GUARDS, patching


def test_seams_are_listed_for_patches_that_exist():
    assert set(patching._NEEDS) <= {patch for targets in GUARDS.values() for _, patch in targets}
