"""The task that grows the graph, beside the head."""

from __future__ import annotations

import contextlib

from msgspec import Raw, json

from hpcflow.branching.evaluation import Evaluation
from hpcflow.branching.payloads import RESULTS
from hpcflow.graph.context import Context
from hpcflow.graph.values import Value
from hpcflow.pytask.importing import open_code, working_in
from hpcflow.pytask.pickling import unpack


def evaluate(ctx: Context) -> None:
    code = open_code(ctx.root)
    evaluation = Evaluation(ctx.root, unpack(ctx.root, json.decode(ctx.group.payload, type=Value)))
    exchange = evaluation.exchange
    with working_in(code.sources.cwd), contextlib.closing(evaluation):
        while True:
            for batch in evaluation.advance():
                ctx.create(batch)
            if not exchange.unanswered:
                break
            ctx.watch(exchange.questions)
            exchange.questions = []
            for key in ctx.wait(()):
                exchange.answer(key, ctx.values[key])
    ctx.output(RESULTS, Value(json=Raw(json.encode(list(evaluation.results())))))
