import pytest

from scanner.hotplug import HotplugReconciler

A, B = "fa:16:3e:00:00:0a", "fa:16:3e:00:00:0b"


@pytest.fixture
def appliance(mocker, clock):
    appliance = mocker.Mock(macs={A})
    appliance.found.side_effect = lambda: appliance.macs
    calls = appliance.found, appliance.attach, appliance.detach
    appliance.reconciler = HotplugReconciler(*calls, appear_timeout=10, max_attempts=2, clock=clock)

    def serve(expected, seconds):
        end = clock.now + seconds
        while not (progress := appliance.reconciler.reconcile(expected)).converged:
            if clock.now + progress.next_in > end:
                break
            clock.now += progress.next_in
        return progress

    appliance.serve = serve
    return appliance


def test_calls_that_work_on_the_spot_converge_in_one_round(appliance):
    appliance.attach.side_effect = appliance.macs.add
    appliance.detach.side_effect = appliance.macs.remove

    assert appliance.reconciler.reconcile(["FA-16-3E-00-00-0B"]).converged
    assert appliance.macs == {B}


def test_a_device_that_is_on_its_way_is_not_attached_again(appliance):
    assert appliance.serve([A, B], 9).missing == {B}
    appliance.macs.add(B)

    assert appliance.serve([A, B], 0).converged and appliance.attach.call_count == 1


@pytest.mark.parametrize(("expected", "verb", "mac"), [([A, B], "attach", B), ([], "detach", A)])
def test_a_call_that_has_no_effect_counts_as_an_attempt(appliance, expected, verb, mac):
    call = getattr(appliance, verb)

    progress = appliance.serve(expected, 21)
    assert "did not" in progress.failed[mac] and progress.next_in == 60 and call.call_count == 2
    assert appliance.serve(expected, 60).failed and call.call_count == 3


def test_a_failure_is_forgotten_once_the_mac_is_no_longer_expected(appliance):
    appliance.attach.side_effect = RuntimeError("no slot")
    assert appliance.serve([A, B], 5).failed == {B: "no slot"}

    assert appliance.serve([A], 0) == (set(), set(), {}, None)
    assert not appliance.serve([A, B], 0).failed


def test_retry_now_cuts_the_cooldown_short(appliance):
    appliance.attach.side_effect = RuntimeError("no slot")
    appliance.serve([A, B], 5)
    appliance.attach.side_effect = appliance.macs.add
    appliance.reconciler.retry_now()

    assert appliance.serve([A, B], 0).converged


def test_an_appliance_that_cannot_be_read_is_left_alone(appliance):
    appliance.found.side_effect = OSError("unreachable")

    assert appliance.serve([B], 30).failed == {"found": "unreachable"}
    assert appliance.found.call_count == 2
    assert not appliance.attach.called and not appliance.detach.called


def test_a_bad_mac_is_refused_before_anything_is_detached(appliance):
    with pytest.raises(ValueError, match='"eth0" is not a MAC'):
        appliance.reconciler.reconcile(["eth0"])

    assert not appliance.detach.called


def test_a_device_that_keeps_dropping_out_runs_out_of_attempts(appliance, clock):
    appliance.attach.side_effect = appliance.macs.add
    for _ in range(30):
        progress = appliance.reconciler.reconcile([A, B])
        appliance.macs.discard(B)
        clock.now += 1

    assert progress.failed == {B: "the device went"} and appliance.attach.call_count == 2


def test_a_device_that_goes_long_after_its_attach_is_attached_at_once(appliance, clock):
    appliance.attach.side_effect = appliance.macs.add
    for _ in range(5):
        assert appliance.reconciler.reconcile([A, B]).converged
        appliance.macs.discard(B)
        clock.now += 11


@pytest.mark.parametrize("arrives", [False, True])
def test_an_attach_that_is_no_longer_wanted_is_seen_to_its_end(appliance, arrives):
    appliance.detach.side_effect = appliance.macs.remove
    appliance.serve([A, B], 0)
    assert not appliance.serve([A], 5).converged
    if arrives:
        appliance.macs.add(B)

    assert appliance.serve([A], 5).converged and appliance.macs == {A}
