"""The front end for ST4SD packages: FlowIR and DSL 2.0."""
