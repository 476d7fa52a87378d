"""The models: a file for each backbone, and `click_model` to put one together with the rest.

Shapes: B records, F fields, d embedding width, D = F * d, P pairs of fields.
"""
