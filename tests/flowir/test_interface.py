import json

import pytest

pytest.importorskip("pandas")

WORKFLOW = """
    variables: {default: {global: {scale: 1}}}
    components:
    - {name: Measure, command: {executable: cat, arguments: "data/t.csv:ref"}, references: ["data/t.csv:ref"]}
    output:
      Table: {data-in: "Measure:output", stages: [stage0]}
    interface:
      inputSpec:
        hasAdditionalData: true
        inputExtractionMethod:
          csvColumn: {source: {path: input/ids.csv}, args: {column: id}}
      propertiesSpec:
      - name: Mass
        propertyExtractionMethod:
          csvDataFrame: {source: {keyOutput: Table}, args: {renameColumns: {id: input-id}}}
      - name: Size
        propertyExtractionMethod:
          hookGetProperties: {source: {keyOutput: Table}}
"""
HOOKS = """
    import pandas

    def get_additional_input_data(input_id, instance_dir):
        return [input_id + ".xyz"]

    def get_properties(property_name, property_output_file, input_id_file, variables):
        return pandas.DataFrame({"input-id": ["NA", "x"], property_name: [int(variables["scale"]), 2]})
"""


def test_ids_and_properties(author):
    author.write(
        WORKFLOW, {"hooks/interface.py": HOOKS, "data/t.csv": "id;Mass;Note\n007;0.1;a\nNA;23.5;b\n"}
    )
    author.user.write("ids.csv", "\ufeffid\r\n007\r\nNA\r\n\r\n")
    assert "output/properties.csv" in author.submit("-i", "ids.csv", "--set", "scale=9").stdout
    assert json.loads(author.user.read("output/input-ids.json")) == ["007", "NA"]
    assert json.loads(author.user.read("output/additional_input_data.json"))["007"] == ["007.xyz"]
    expected = "input-id;mass;note;size\n007;0.1;a;\nNA;23.5;b;9\nx;;;2\n"
    assert author.user.read("output/properties.csv") == expected


def test_a_missing_column_fails_the_run(author):
    author.write(WORKFLOW, {"hooks/interface.py": HOOKS, "data/t.csv": "id,mass\n"})
    author.user.write("ids.csv", "name,ids\na,b\n")
    assert "has no column 'id'. Did you mean 'ids'?" in author.submit("-i", "ids.csv", expect=1).stderr
