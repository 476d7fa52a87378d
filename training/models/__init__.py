"""The models. Each module that `ModelName` lists defines a backbone named `Model`.

Shapes: B records, F fields, d embedding width, D = F * d, P pairs of fields.
"""
