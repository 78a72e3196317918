"""The bundled populations: the National Health Interview Survey (NHIS) and its synthetic copy.

`nhis` builds a population from the public-use files, using the variable definitions in
`nhis_variables`. `synthetic` generates a population with the same columns and needs no download.
"""
