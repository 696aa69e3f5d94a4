# `calibrated`, and then distillation on the KL to the source. Held-out rows choose the step to
# keep. It holds the whole model, and wants a GPU.
method: distill
# With no text given, the model writes its own.
# calibration: my-text.jsonl
calibration_rows: 2048
# steps: 600                     # of 16 rows each. By default it follows the number of rows
