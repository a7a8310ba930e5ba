description: This machine, with no scheduler
backend: fork
