"""Ranks within one worker."""

from cluster import installed, require
from launch.network import Network, PrivateCluster, PrivateUser

FLOW = """
    from hpcflow import Automation, Output, Resources, Step

    class Work(Step):
        resources = Resources(ranks=2)
        total = Output(int)
        def execute(self):
            self.total = self.comm.allreduce(self.comm.rank + 1)

    class Main(Step):
        def execute(self):
            print("total", int(Work().total))

    if __name__ == "__main__":
        Automation(Main).run()
"""
SITE = "dask: {cluster: slurm, cores: 2, memory: 1G, walltime: 10m, host: 127.0.0.1, worker_interface: lo}"


def test_a_task_has_its_ranks_inside_a_workers_batch_job(request, tmp_path):
    require(installed("mpiexec"), "needs the package openmpi-bin")
    network = Network()
    request.addfinalizer(network.close)
    cluster = PrivateCluster(network, nodes=1)
    request.addfinalizer(cluster.down)
    user = PrivateUser(tmp_path, network)
    request.addfinalizer(user.clean_up)
    user.env.update(cluster.env)
    assert "total 3" in user.submit(user.write("flow.py", FLOW), "--site", user.write("s.yaml", SITE)).stdout
