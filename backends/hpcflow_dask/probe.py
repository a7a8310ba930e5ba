"""`python -m hpcflow_dask.probe`: reads a site, and prints what Dask makes of it. It starts nothing."""

from __future__ import annotations

import asyncio
import sys

import msgspec

from hpcflow.site.dask import Workers
from hpcflow.site.model import Site
from hpcflow.util.errors import InputError
from hpcflow_dask.clusters import connect
from hpcflow_dask.survey import Findings


async def worker_sizes(site: Site) -> list[Workers]:
    async with await connect(site) as client:
        workers = (await client.scheduler.identity(n_workers=-1))["workers"].values()
    sizes = sorted(((worker["nthreads"], worker["memory_limit"] or 0) for worker in workers), reverse=True)
    return [Workers(cores=cores, memory=least) for cores, least in sorted(dict(sizes).items())]


async def examine(site: Site) -> Findings:
    try:
        if site.dask.address:
            return Findings(workers=await worker_sizes(site))
        from hpcflow_dask.worker_jobs import check

        return Findings(scripts=check(site))
    except InputError as error:
        return Findings(problems=list(error.problems))


if __name__ == "__main__":
    findings = asyncio.run(examine(msgspec.json.decode(sys.stdin.buffer.read(), type=Site)))
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(findings))
