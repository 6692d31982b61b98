import numpy as np
import pytest
from scipy.stats import binomtest

from conceptwatch.bias.decision import RISK, Criteria
from conceptwatch.functional.reliance import clustered_bounds

CRITERIA = Criteria(0.1, 0.25, 80)


def status(random, reliance, classes, alerts=0):
    """One class through the rounds, with the noise of photographs: 40 objects and 40 donors."""
    objects, controls, foreigners = np.arange(80) % 40, *random.integers(40, size=(2, 80))
    own, by_control, by_foreign = random.normal(0, (0.15, 0.1, 0.1), (40, 3)).T
    chances = (
        0.65 + own[objects, None] + np.stack([by_control[controls], by_foreign[foreigners]], 1)
    )
    pairs = random.beta(*np.stack([chances, 1 - chances]).clip(0.01) * 2) * (1, 1 - reliance)
    for swaps in CRITERIA.rounds:
        groups = [each[:swaps] for each in (objects, controls, foreigners)]
        risks = CRITERIA.risks(swaps, swaps == 80, classes, alerts)
        share, bounds = (
            1 - np.divide(*pairs[:swaps].sum(0)[::-1]),
            clustered_bounds(pairs[:swaps], groups, risks),
        )
        result = CRITERIA.status("background", share, *bounds, swaps == 80)
        if result != "undecided":
            break
    return result


def test_80_classes_over_50_epochs_raise_no_false_alert_even_with_fresh_noise_each_time():
    random = np.random.default_rng(0)
    assert "alert" not in {status(random, 0, 80) for _ in range(80 * 50)}


def test_the_error_rates_at_the_limits_are_within_the_risk():
    random = np.random.default_rng(1)
    assert np.mean([status(random, 0.1, 1) == "alert" for _ in range(600)]) <= RISK
    assert np.mean([status(random, 0.25, 1) == "clean" for _ in range(600)]) <= RISK
    assert np.mean([status(random, 0.6, 10) == "alert" for _ in range(200)]) >= 0.95


def test_alerts_of_other_classes_add_power_and_keep_false_ones_rare():
    random = np.random.default_rng(2)
    alone, among = (
        np.mean([status(random, 0.35, 40, alerts) == "alert" for _ in range(200)])
        for alerts in (0, 10)
    )
    assert among > alone + 0.1
    assert np.mean([status(random, 0, 40, 10) == "alert" for _ in range(1000)]) <= 0.002


@pytest.mark.parametrize("objects", [8, 20, 60])
@pytest.mark.parametrize("found", [0.5, 0.9])
def test_the_lower_bound_holds_for_scores_that_are_all_or_nothing(objects, found):
    random = np.random.default_rng(3)
    pairs = (random.random((500, objects, 2)) < (found, 0.9 * found)).astype(float)
    lower = [clustered_bounds(each, [range(objects)], (RISK, RISK))[0] for each in pairs]
    assert binomtest(sum(np.greater(lower, 0.1)), 500, RISK, "greater").pvalue > 0.01


@pytest.mark.parametrize("cap", [20, 50, 80, 320])
def test_the_rounds_spend_the_risk_exactly(cap):
    criteria = Criteria(0.1, 0.25, cap)
    assert criteria.rounds[-1] == cap and criteria.rounds == sorted(set(criteria.rounds))
    for last in criteria.rounds:
        spent = [criteria.risks(n, n == last, 4, 0) for n in criteria.rounds if n <= last]
        assert np.sum(spent, 0) == pytest.approx((RISK / 4, RISK))


@pytest.mark.parametrize(("share", "status"), [(0.2, "clean"), (0.3, "undecided")])
def test_a_loss_over_the_tolerance_on_the_inner_rim_is_never_clean(share, status):
    assert Criteria(0.1, 0.25, 320).status("inner rim", share, 0.15, 0.35, True) == status
