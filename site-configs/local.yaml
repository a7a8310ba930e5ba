backend: fork
