# A loop keeps templates of its components in its own payload, and creates more of them after a resume.
components:
- name: Seed
  command: {executable: cat, arguments: "input/seed.txt:ref"}
  references: ["input/seed.txt:ref"]
- name: doubling
  stage: 1
  $import: doubling.yaml
  bindings:
    number: stage0.Seed:output
- name: History
  stage: 2
  command: {executable: echo, arguments: "stage1.Double:loopoutput"}
  references: ["stage1.Double:loopoutput"]
output:
  History: {data-in: "stage2.History:output"}
