"""The Collatz sequence: a subworkflow with two arms, inside a loop.

hpcflow submit examples/collatz/workflow.py --set number=27
"""

import hpcflow.branching as tb


@tb.workflow
class Iteration:
    number = tb.var()

    @tb._if(true="even", false="odd")
    @tb.task
    def parity(self):
        return tb.node("is_even", number=self.number)

    @tb.branch("even")
    @tb.jump("merge")
    @tb.task
    def halved(self):
        return tb.node("halve", number=self.number)

    @tb.branch("odd")
    @tb.jump("merge")
    @tb.task
    def tripled(self):
        return tb.node("triple_and_add_one", number=self.number)

    @tb.branch("merge")
    @tb.define
    def following(self):
        return self.Phi(even=self.halved, odd=self.tripled)


@tb.workflow
class Collatz:
    number = tb.var()

    @tb.branch("entry", loop=True)
    @tb.subworkflow
    def iteration(self):
        return Iteration(number=self.Phi(default=self.number, entry=self.iteration.following))

    @tb.branch("entry", loop=True)
    @tb.task
    def sequence(self):
        so_far = self.Phi(default=[self.number], entry=self.sequence)
        return tb.node("extend", sequence=so_far, number=self.iteration.following)

    @tb.branch("entry", loop=True)
    @tb._if(true="finish", false="entry")
    @tb.task
    def arrived(self):
        return tb.node("is_one", number=self.iteration.following)

    @tb.branch("finish")
    @tb.define
    def result(self):
        return self.sequence


def workflow(runner):
    runner.run_workflow(Collatz(number=5))
