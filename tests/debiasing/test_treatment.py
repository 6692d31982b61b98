from types import SimpleNamespace

from conceptwatch.debiasing.costs import Figures
from conceptwatch.debiasing.treatment import Treatment

START = Figures(0.9, 0.9, 0.0)


def course(*measurements, may_stop=True):
    steps = [Treatment(START, START)]
    for status, *figures in measurements:
        steps.append(steps[-1].after(SimpleNamespace(status=status), Figures(*figures), may_stop))
    return steps


def test_it_strengthens_only_while_the_reliance_stays():
    first, stuck, falling = course(("alert", 0.9, 0.9, 0), ("alert", 0.5, 0.9, 0))
    assert first.rate < stuck.rate == falling.rate


def test_a_cure_eases_off_but_never_ends_and_a_relapse_raises_its_floor():
    clean, alert = [("clean", 0.05, 0.9, 0)] * 5, [("alert", 0.5, 0.9, 0)]
    steps = course(*clean, *alert, *clean)
    assert [steps[n].state for n in (5, 6, -1)] == ["cured", "treated", "cured"]
    assert 0 < steps[5].rate < steps[0].rate and steps[-1].rate > steps[5].rate


def test_it_gives_up_on_a_reliance_that_stays_but_not_on_one_that_fell():
    assert course(*[("alert", 0.9, 0.9, 0)] * 6)[-1].state == "backed off"
    assert course(*[("alert", 0.2, 0.9, 0)] * 9)[-1].state == "treated"
    assert course(*[("alert", 0.2, 0.9, 0.1)] * 9)[-1].state == "backed off"


def test_lasting_harm_ends_it_and_passing_harm_does_not():
    harmed = [("clean", 0.1, 0.9, 0.4)] * 4
    assert course(*harmed)[-1].rate == 0 and "exempt=" in course(*harmed)[-1].message("boat")
    assert course(*harmed, may_stop=False)[-1].rate > 0
    swinging = [("clean", 0.1, 0.9, 0.4), ("alert", 0.4, 0.9, 0)] * 3
    assert course(*swinging)[-1].state == "backed off"
    healing = [("clean", 0.1, 0.9, share) for share in (0.5, 0.4, 0.3, 0.2, 0.1)]
    assert course(*healing)[-1].state == "cured"
