"""Three steps for each file in a folder, each with software of its own, and one table of them all.

./prepare 100 && module use "$PWD/modules" && python pipeline.py run --backend slurm
./prepare 120 && hpcflow resume --update
"""

from hpcflow import Automation, Command, File, Input, Output, Resources, Software, Step, gather, publish


class Trim(Command):
    resources = Resources(software=Software(conda="envs/trimmer"))
    reads = Input(File)
    trimmed = Output(File, path="{reads.name}")
    command = "trimmer < {reads} > {trimmed}"


class Assemble(Command):
    resources = Resources(memory="16G", time="1h", software=Software(modules=["assembler/2.1"]))
    reads = Input(File)
    contigs = Output(File, path="{reads.stem}.fasta")
    command = "assembler {reads} > {contigs}"


class Measure(Command):
    resources = Resources(software=Software(venv="envs/measure"))
    contigs = Input(File)
    row = Output(File)
    command = "measure {contigs} > {row}"


class Table(Command):
    rows = Input(list[File])
    table = Output(File, path="samples.tsv")
    command = "cat {rows} | sort > {table}"


class Main(Step):
    def execute(self):
        rows = []
        for reads in sorted(File("reads").glob("*.fastq")):
            trim = Trim(f"trim-{reads.stem}", reads=reads)
            assemble = Assemble(f"assemble-{reads.stem}", reads=trim.trimmed)
            rows.append(Measure(f"measure-{reads.stem}", contigs=assemble.contigs).row)
            publish(assemble.contigs, "results/contigs")
        publish(Table(rows=gather(rows, allow_failed=2)).table, "results")


if __name__ == "__main__":
    Automation(Main).run()
