# A Slurm cluster of four small nodes in one container, on top of the image that Dockerfile makes:
#   docker build -f containers/cluster.Dockerfile -t hpcflow-cluster .
#   docker run --rm -it --hostname localhost --network none hpcflow-cluster
ARG BASE=hpcflow
FROM $BASE

RUN apt-get -qq update \
    && DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends install \
        slurmctld slurmd slurm-client munge >/dev/null \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /etc/munge/munge.key
COPY tools/slurm-cluster containers/with-cluster /usr/local/bin/
WORKDIR /opt/examples
ENTRYPOINT ["with-cluster"]
CMD ["bash"]
