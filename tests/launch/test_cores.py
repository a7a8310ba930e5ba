from hypothesis import given
from hypothesis import strategies as st

from hpcflow.graph.resources import Resources
from hpcflow.launch.mpi import Share, launcher_words, processors_of


@given(st.integers(2, 16), st.sampled_from([1, 2, 4]), st.booleans(), st.data())
def test_tasks_on_one_node_get_separate_processors(count, threads, counts_threads, data):
    cores = [[core + count * thread for thread in range(threads)] for core in range(count)]
    total = count * threads if counts_threads else count
    cut = data.draw(st.integers(1, total - 1))
    first, second = (processors_of(own, total, cores) for own in (range(cut), range(cut, total)))
    assert sorted(first + second) == list(range(count * threads))


def test_ranks_on_a_shared_node_keep_to_their_cores_and_gpus():
    env = {"HPCFLOW_NODE": "n7", "CUDA_VISIBLE_DEVICES": "2,3"}
    share = Share(packed=True, cores=(4, 5), node_cores=8)
    words = launcher_words("srun --mpi=pmi2", Resources(ranks=2), share, env)
    assert {"--nodelist=n7", "--overlap", "--ntasks=2", "CUDA_VISIBLE_DEVICES=2,3"} <= set(words)
    assert words[-2] == "--cpu-list"
    assert " ibrun -n 2 -o 4 " in " ".join(launcher_words("ibrun", Resources(ranks=2), share, env))
