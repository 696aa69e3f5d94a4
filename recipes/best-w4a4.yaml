# `w4a4`, and then distillation through the rounded activations.
# Held-out rows choose the step to keep. It holds the whole model, and wants a GPU.
method: distill
activations: true
smooth: true                     # adapters for the source no longer fit
yaqa: true
# With no text given, the model writes its own.
# calibration: my-text.jsonl
mix_bundled: true                # varied rows among yours, for other kinds of text
calibration_rows: 4096
# steps: 500                     # of 16 rows each. By default it follows the number of rows
