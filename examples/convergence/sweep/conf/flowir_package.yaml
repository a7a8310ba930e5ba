# The energy of a molecule at evenly spaced bond lengths. It also runs alone: hpcflow submit sweep
variables:
  default:
    global:
      low: 0.4
      high: 2.0
      points: 9

components:
  - name: Energy
    command:
      executable: bin/energy.sh
      arguments: "%(low)s %(high)s %(points)s %(replica)s"
    workflowAttributes:
      replicate: "%(points)s"

  - name: Curve
    stage: 1
    command:
      executable: printf
      arguments: "'%s\\n' length,energy stage0.Energy:output > curve.csv"
      expandArguments: none
    references: ["stage0.Energy:output"]
    workflowAttributes:
      aggregate: true

output:
  Curve:
    data-in: stage1.Curve/curve.csv:ref
    description: Energy in eV against bond length in Å
    type: csv
