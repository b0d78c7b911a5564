from scanner.core.retry import RetryLedger, RetryPolicy


def test_delays_double_up_to_the_cooldown_and_the_last_attempt_parks(clock):
    ledger = RetryLedger(RetryPolicy(max_attempts=5, retry_delay=1, cooldown=6), clock)

    history = [(ledger.fail("a", "boom"), ledger.wait_for("a")) for _ in range(6)]

    assert history == [(False, 1), (False, 2), (False, 4), (False, 6), (True, 6), (False, 6)]
    assert ledger.parked() == {"a": "boom"} and ledger.wait_for("b") == 0


def test_expedite_gives_one_attempt_and_forget_gives_all(clock):
    ledger = RetryLedger(RetryPolicy(max_attempts=1), clock)
    ledger.fail("a", "boom")
    ledger.expedite()
    assert ledger.wait_for("a") == 0 and not ledger.fail("a", "boom")

    ledger.forget("a")
    assert ledger.fail("a", "boom")


def test_a_failure_is_explained_with_its_next_attempt(clock):
    ledger = RetryLedger(RetryPolicy(max_attempts=2), clock)
    ledger.fail("a", "boom")
    assert ledger.explain("a") == "attempt 1 failed, next in 1 s: boom"

    ledger.fail("a", "bang")
    assert ledger.explain("a") == "attempt 2 failed, next in 60 s (parked): bang"


def test_very_many_attempts_do_not_overflow():
    assert RetryPolicy(max_attempts=10**6).delay(5000) == 60
