# hpcflow with mpi4py and MPICH. From the top of the repository:
#   docker build -f containers/Dockerfile -t hpcflow .
ARG BASE=debian:bookworm-slim
FROM $BASE

COPY pyproject.toml README.md requirements.lock /opt/source/
COPY hpcflow /opt/source/hpcflow
COPY backends /opt/source/backends
COPY site-configs /opt/source/site-configs
COPY examples /opt/examples

# MPICH speaks PMI-2, which every Slurm offers, and many clusters' own libraries can stand in for it.
RUN apt-get -qq update \
    && DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends install python3-venv >/dev/null \
    && python3 -m venv /opt/hpcflow \
    && /opt/hpcflow/bin/pip install --quiet --no-cache-dir --constraint /opt/source/requirements.lock \
        "/opt/source[graph,mpi]" mpich \
    && rm -rf /opt/source /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
ENV PATH=/opt/hpcflow/bin:$PATH
CMD ["bash"]
