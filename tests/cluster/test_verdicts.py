from outsize.cluster.liveness import Farewell, Peer, Wait, find_cycle, verdict


def test_an_old_report_of_a_wait_is_no_deadlock():
    ring = {0: Wait("", [1], [0, 1, 0]), 1: Wait("", [2], [0, 0, 1]), 2: Wait("", [0], [1, 0, 0])}
    assert find_cycle(0, ring) == [0, 1, 2]
    assert find_cycle(0, ring | {0: Wait("", [1], [0, 1, 1])}) is None


def test_a_meeting_that_is_begun_but_not_yet_awaited_is_no_deadlock():
    waits = {0: Wait("", [1], [0, 2, 0]), 1: Wait("", [2], [1, 0, 1]), 2: Wait("", [0], [1, 0, 0])}
    assert find_cycle(0, waits) == [0, 1, 2]
    assert find_cycle(0, waits | {0: waits[0]._replace(ahead=[1])}) is None


def test_a_worker_may_leave_while_its_last_message_is_on_the_way():
    wait = Wait("a tensor from {}", [1], [0, 4])
    assert verdict(0, wait, {1: Peer("B", farewell=Farewell([4, 0]), gone=True)}, 30) is None
    assert "B had finished" in verdict(0, wait, {1: Peer("B", farewell=Farewell([3, 0]))}, 30)


def test_a_death_is_told_before_the_failures_that_follow_from_it():
    peers = {1: Peer("B", farewell=Farewell([0] * 3, "B failed")), 2: Peer("C", gone=True)}
    assert verdict(0, Wait("{}", [1], [0, 1, 0]), peers, 30).startswith("C was killed")
