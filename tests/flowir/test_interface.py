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
        return pandas.DataFrame({"input-id": ["NA", "x"], property_name: [variables["scale"] + 0, 2]})
"""


def test_ids_and_properties(author):
    author.write(
        WORKFLOW, {"hooks/interface.py": HOOKS, "data/t.csv": "id;Mass;Note\n007;0.1;a\nNA;23.5;b\n"}
    )
    author.user.write("ids.csv", "\ufeffid\r\n007\r\nNA\r\n\r\n")
    assert "output/properties.csv" in author.submit("-i", "ids.csv", "--set", "scale=9").stdout
    assert json.loads(author.user.read("output/input-ids.json")) == ["007", "NA"]
    assert json.loads(author.user.read("output/additional_input_data.json"))["007"] == ["007.xyz"]
    expected = "input-id;mass;note;size\n007;0.1;a;\nNA;23.5;b;9.0\nx;;;2.0\n"
    assert author.user.read("output/properties.csv") == expected


def test_every_id_has_a_row_in_order(author):
    by_mass = WORKFLOW.partition("      - name: Size")[0]
    author.write(by_mass, {"hooks/interface.py": HOOKS, "data/t.csv": "id,mass\n10,0.1\n9,2\n"})
    author.user.write("ids.csv", "id\n10\n9\n1\n")
    author.submit("-i", "ids.csv")
    assert author.user.read("output/input-ids.json") == "[\n    10,\n    9,\n    1\n]"
    assert author.user.read("output/properties.csv") == "input-id;mass\n1;\n9;2.0\n10;0.1\n"


def test_a_missing_column_fails_the_run(author):
    author.write(WORKFLOW, {"hooks/interface.py": HOOKS, "data/t.csv": "id,mass\n"})
    author.user.write("ids.csv", "name,ids\na,b\n")
    assert "has no column 'id'. Did you mean 'ids'?" in author.submit("-i", "ids.csv", expect=1).stderr
