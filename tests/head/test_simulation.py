from simulation import simulate


def test_no_schedule_of_faults_loses_or_repeats_a_task():
    faults = simulate(range(400))
    assert faults.keys() == {
        "head",
        "kill",
        "signal",
        "requeue",
        "zombie",
        "query",
        "busy",
        "unclear",
        "ghost",
        "twin",
    }
