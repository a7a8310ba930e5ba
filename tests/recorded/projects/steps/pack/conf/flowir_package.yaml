components:
  - name: Run
    command: {executable: cat, arguments: "input/given.txt:ref"}
    references: ["input/given.txt:ref"]
output:
  Text: {data-in: "stage0.Run:output"}
