"""The learned dynamics: ensembles of small networks. Importing its modules loads torch."""
