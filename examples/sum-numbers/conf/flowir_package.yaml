# Makes rows of random numbers, sums each row in a task of its own, and adds up the sums.
#
#   hpcflow submit examples/sum-numbers --set my_random_seed=42        TotalSum is 31
#   hpcflow submit examples/sum-numbers --set numberOfPoints=100 --backend slurm

variables:
  default:
    global:
      numberOfPoints: 3
      my_random_seed: ""  # empty: other numbers in every run
      addToSum: 10

components:
- name: GenerateInput
  command:
    executable: bin/make_rows.py
    arguments: "%(numberOfPoints)s %(my_random_seed)s"

# One replica for each row. `:ref` is a path.
- name: ExtractRow
  stage: 1
  command:
    executable: bin/print_row.sh
    arguments: "%(replica)s stage0.GenerateInput/rows.csv:ref"
  references: ["stage0.GenerateInput/rows.csv:ref"]
  workflowAttributes:
    replicate: "%(numberOfPoints)s"

# Its producer is replicated, so it is too. `:output` is what the producer printed.
- name: PartialSum
  stage: 1
  command:
    executable: bin/add.sh
    arguments: ExtractRow:output
  references: ["ExtractRow:output"]

# One task, which gets the output of every replica.
- name: Sum
  stage: 2
  command:
    executable: bin/add.sh
    arguments: "%(addToSum)s stage1.PartialSum:output"
  references: ["stage1.PartialSum:output"]
  workflowAttributes:
    aggregate: true

# `:copy` puts a file in the task's folder. Stages are not barriers, so this starts at once.
- name: Cat
  stage: 3
  command:
    executable: cat
    arguments: note.txt
  references: ["data/note.txt:copy"]

output:
  TotalSum:
    data-in: stage2.Sum:output
    description: The sum of all the rows, plus addToSum
