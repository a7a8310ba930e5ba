"""One 4-rank simulation for each row of a table, and a plot of those that succeed.

module use "$PWD/modules" && python sweep.py run --backend slurm
"""

import csv

import chart

from hpcflow import Automation, Command, File, Input, Output, Resources, Software, Step, gather, publish


class Simulate(Command):
    resources = Resources(ranks=4, time="5m", software=Software(modules=["oscillator/1.0"]))
    row = Input(dict)
    amplitude = Output(float)
    command = "oscillator -f {row[frequency]} -d {row[damping]} -s {row[step]} -o {amplitude}"


class Plot(Step):
    points = Input(list)
    image = Output(File)

    def execute(self):
        chart.draw(self.points, self.folder_ / "resonance.svg")
        self.image = self.folder_ / "resonance.svg"


class Main(Step):
    table = Input(File, default="rows.csv")
    results = Input(File, default="results")

    def execute(self):
        with open(self.table, newline="", encoding="utf-8-sig") as file:
            points = [(row, Simulate(row["name"], row=row).amplitude) for row in csv.DictReader(file)]
        publish(Plot(points=gather(points, allow_failed=5)).image, self.results)


if __name__ == "__main__":
    Automation(Main).run()
