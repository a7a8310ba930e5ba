qc: {min_size: 3, names: [a, b]}
reference: none
