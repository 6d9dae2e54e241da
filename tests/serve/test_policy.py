import functools
from dataclasses import replace
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from outsize.serve.settings import Execution, Loading, ModelSettings, Policy, Settings
from outsize.serve.versions.policy import Load, Unload, choose, count_codecs, next_change
from outsize.serve.versions.source import Candidate

latest = functools.partial(choose, Policy())


def version(number, stamp=0):
    return Candidate(number, Path(str(number)), stamp, Execution())


def test_a_failed_version_is_passed_over_until_its_files_change():
    failed = {version(3)}
    assert latest([version(3), version(2)], [], failed) == [version(2)]
    assert latest([version(3, stamp=1), version(2)], [], failed) == [version(3, stamp=1)]


def test_only_an_empty_folder_wants_nothing():
    assert latest([version(3)], [version(2)], {version(3)}) == [version(2)]
    assert latest([], [version(2)], set()) == []


def test_a_rewritten_folder_that_fails_leaves_its_version_serving():
    found, broken = [version(3, stamp=1), version(2)], {version(3, stamp=1)}
    assert latest(found, [version(3)], broken) == [version(3)]


def test_a_named_version_that_is_not_there_yet_unloads_nothing():
    assert choose(Policy(None, frozenset({3})), [], [version(2)], set()) == [version(2)]


numbers = st.sets(st.integers(1, 5))


@given(on_disk=numbers, broken=numbers, serving=numbers, count=st.sampled_from([1, 2, None]))
def test_the_steps_end_at_the_newest_good_versions_without_a_gap(on_disk, broken, serving, count):
    found = [version(number) for number in sorted(on_disk, reverse=True)]
    loaded, failed = {version(number) for number in serving - broken}, set()
    before = set(loaded)
    for _ in range(12):
        match next_change(choose(Policy(count), found, loaded, failed), loaded):
            case Load(candidate):
                (failed if candidate.number in broken else loaded).add(candidate)
            case Unload(candidate):
                loaded.remove(candidate)
                assert loaded or not on_disk
    assert next_change(choose(Policy(count), found, loaded, failed), loaded) is None
    if good := on_disk - broken:
        assert loaded == set(map(version, sorted(good, reverse=True)[:count]))
    else:
        assert loaded == (before if on_disk else set())


def test_codecs_take_no_more_cores_than_the_models_were_given():
    settings = Settings((ModelSettings("m", Path("m")),))
    limited = replace(settings, loading=Loading(threads=2))
    counts = [count_codecs(s, 32) for s in (settings, limited, replace(limited, instances=3))]
    assert (counts, count_codecs(Settings(()), 4)) == ([32, 2, 6], 4)
