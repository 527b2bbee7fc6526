from hypothesis import given
from hypothesis import strategies as st

from supervisord_lite.supervisor.core.suspicion import regroup


def test_first_time_suspects_are_retried_together():
    assert len(set(regroup([None] * 50))) == 1


@given(st.integers(1, 256), st.data())
def test_the_guilty_run_is_alone_after_a_logarithmic_number_of_deaths(runs, data):
    guilty, cohorts = data.draw(st.integers(0, runs - 1)), dict.fromkeys(range(runs))
    for _ in range(1 + (runs - 1).bit_length()):
        together = [run for run in cohorts if cohorts[run] == cohorts[guilty]]
        cohorts.update(zip(together, regroup([cohorts[run] for run in together]), strict=True))
    assert list(cohorts.values()).count(cohorts[guilty]) == 1
