from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from outsize.serve.policy import Load, Unload, latest, next_change
from outsize.serve.source import Candidate


def version(number, stamp=0):
    return Candidate(number, Path(str(number)), stamp)


def test_a_failed_version_is_passed_over_until_its_files_change():
    failed = {version(3)}
    assert latest([version(3), version(2)], [], failed) == [version(2)]
    assert latest([version(3, stamp=1), version(2)], [], failed) == [version(3, stamp=1)]


def test_only_an_empty_folder_wants_nothing():
    assert latest([version(3)], [version(2)], {version(3)}) == [version(2)]
    assert latest([], [version(2)], set()) == []


numbers = st.sets(st.integers(1, 5))


@given(on_disk=numbers, broken=numbers, serving=numbers)
def test_the_steps_end_at_the_newest_good_version_and_never_leave_a_gap(on_disk, broken, serving):
    found = [version(number) for number in sorted(on_disk, reverse=True)]
    loaded, failed = {version(number) for number in serving - broken}, set()
    before = set(loaded)
    for _ in range(12):
        match next_change(latest(found, loaded, failed), loaded):
            case Load(candidate):
                (failed if candidate.number in broken else loaded).add(candidate)
            case Unload(candidate):
                loaded.remove(candidate)
                assert loaded or not on_disk
    assert next_change(latest(found, loaded, failed), loaded) is None
    if good := on_disk - broken:
        assert loaded == {version(max(good))}
    else:
        assert loaded == (before if on_disk else set())
