"""How a site starts MPI ranks and containers."""

from msgspec import Struct

ON_HOST = "host"  # in place of a runtime or an image: use the host's own programs
CONTAINER_VARIABLE = "HPCFLOW_CONTAINER"  # overrides `Launch.container`


class Launch(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The `launch` section of a site file."""

    mpi: str = ""  # srun, mpirun, mpiexec or ibrun with any options, or a template
    container: str = ""  # apptainer or singularity with any options, a template, or ON_HOST
    bind: str = ""  # a template's option for one {path}
    gpus: str = ""  # a template's option for a task with GPUs
    pull: str = ""  # the command that fetches an {image} for a template
    binds: tuple[str, ...] = ()  # folders that every container sees
    images: dict[str, str] = {}  # by pattern of names: a file, another name, or ON_HOST
